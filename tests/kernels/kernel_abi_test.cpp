// Tests of the interface between host and kernels: the declarations in abi/, the checks of a lowering against them, and
// override directories from another kiln version. They require no GPU.
#include <regex>
#include <set>

#include "abi/activation.h"
#include "abi/loss.h"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "cuda/gemm_autotuner.hpp"
#include "cuda/lowering/registry.hpp"
#include "kernel_tools/op_cases.hpp"
#include "model/decode_program.hpp"
#include "model/eval_program.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

constexpr cuda::Target kSm90Target{90, 132};

std::string get_error_message(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

/// Returns a program of every kind for `workload`, with each option that changes the dtype of an operand.
std::vector<Program> record_programs(const Workload& workload, DType precision, bool use_fp8) {
  const ModelConfig& config = workload.model_config;
  MicroBatchConfig shape{.batch_size = workload.batch_size, .seq_len = workload.seq_len, .precision = precision};
  std::vector<Program> programs = {LogitsProgram(config, shape, 1).program};
  for (const bool int8_weights : {false, true}) {
    programs.push_back(EvalProgram(config, {shape}, 1, int8_weights).program);
    for (const bool use_decode_linear : {false, true}) {
      const DecodeShape decode_shape{.slot_count = workload.batch_size,
                                     .max_seq_len = workload.seq_len,
                                     .prefill_shapes = {{1, workload.seq_len, use_decode_linear}},
                                     .precision = precision,
                                     .use_decode_linear = use_decode_linear,
                                     .int8_weights = int8_weights,
                                     .sampler = SamplerConfig{{.repetition_penalty = 1.3}, config.vocab_size}};
      programs.push_back(DecodeProgram(config, decode_shape, 1).program);
    }
  }
  shape.use_fp8 = use_fp8;
  shape.optimizer_kind = workload.optimizer_kind;
  for (const DataParallelConfig& data_parallel_config :
       {DataParallelConfig{}, {1, 2, GradientReduceDType::bf16}, {1, 2, GradientReduceDType::one_bit}}) {
    shape.data_parallel_config = data_parallel_config;
    TrainingProgram training(config, shape, true, 1);
    training.enable_ema();
    programs.push_back(training.program);
  }
  return programs;
}

/// Lowers every op of `program` with every variant that supports it, and adds the kernels' paths to `kernel_paths`.
void collect_kernel_paths(const Program& program, const cuda::Target& target, std::set<std::string>& kernel_paths) {
  for (const OpGraph& graph : program.graphs) {
    const std::vector<OpCase> cases = enumerate_cases(graph.nodes, cuda::make_variant_registry(target));
    for (const cuda::KernelSpec& spec : cuda::collect_kernel_specs({to_selected_variants(cases)}, target))
      kernel_paths.insert(spec.source_path);
  }
}

/// Returns `text` as a kiln version with another argument layout exports it.
std::string add_outdated_stamp(const std::string& text) {
  return fmt::format("{}// Exported by kiln; keep this line. layout=00000000 original={}\n", text,
                     compute_hash(text).substr(0, 8));
}

}  // namespace

TEST_CASE("every variant of every op matches the declarations in abi/ in every precision") {
  std::set<std::string> kernel_paths = {cuda::get_checksum_kernel_spec().source_path};
  for (const auto& [precision, use_fp8] : {std::pair{DType::f32, false}, {DType::bf16, false}, {DType::bf16, true}}) {
    for (const Workload& workload : make_edge_case_workloads(use_fp8)) {
      // sm_90 supports every variant that another architecture supports.
      for (const Program& program : record_programs(workload, precision, use_fp8))
        collect_kernel_paths(program, kSm90Target, kernel_paths);
    }
  }
  const cuda::KernelSources sources;
  for (const auto& entry : sources.get_files()) {
    if (entry.first.ends_with(".cu") && !entry.first.starts_with("examples/"))
      CHECK_MESSAGE(kernel_paths.contains(entry.first), entry.first);
  }
  // `kernels bench` fills inputs of any floating-point dtype with InitNormal.
  for (const DType dtype : {DType::f32, DType::bf16, DType::e4m3, DType::e5m2})
    CHECK(cuda::make_variant_registry(kSm90Target)(InitNormal{{0, 0, dtype, 1, 8}}).size() == 1);
}

TEST_CASE("a lowering must pass the declared argument struct and exactly the declared constants") {
  const auto get_error = [](const char* path, const std::vector<cuda::Constant>& constants) {
    return get_error_message(
        [&] { cuda::Lowering(kSm90Target).add_kernel(path, DType::f32, constants, SoftCapArgs{}); });
  };
  const cuda::Constant rows{"ROW_COUNT", 1};
  const cuda::Constant columns{"COLUMN_COUNT", 1};
  CHECK(get_error("loss/soft_cap.cu", {columns, rows}) == "no error");
  CHECK_CONTAINS(get_error("loss/cross_entropy.cu", {rows, columns}), "cross_entropy.cu does not take SoftCapArgs");
  CHECK_CONTAINS(get_error("loss/soft_cap.cu", {rows}), "[ROW_COUNT, COLUMN_COUNT]; got [ROW_COUNT]");
  CHECK_CONTAINS(get_error("loss/soft_cap.cu", {rows, rows}), "got [ROW_COUNT, ROW_COUNT]");
  CHECK_CONTAINS(get_error("loss/soft_cap.cu", {rows, columns, {"SEQ_LEN", 1}}), "COLUMN_COUNT, SEQ_LEN]");
}

TEST_CASE("planning rejects a tensor whose dtype does not match the kernel argument") {
  const auto get_error = [](const Op& op) {
    return get_error_message([&] { cuda::make_variant_registry(kSm90Target)(op); });
  };
  const Tensor fp32_tensor{0, 0, DType::f32, 64, 64};
  const Tensor bf16_tensor{0, 0, DType::bf16, 64, 64};
  CHECK(get_error(SoftCap{fp32_tensor, 1}) == "no error");
  CHECK(get_error(SoftCap{bf16_tensor, 1}) ==
        "soft_cap/elementwise: a kernel argument requires fp32; got a [64, 64] tensor of bf16");
  CHECK_CONTAINS(get_error(GatedActivation{bf16_tensor, fp32_tensor}), "forward.cu: a kernel argument requires bf16");
  CHECK_CONTAINS(get_error(Cast{{0, 0, DType::i32, 64, 64}, fp32_tensor}), "requires fp32 or bf16");
  CHECK_CONTAINS(get_error(GemmBiasAct{{.a = bf16_tensor, .b = fp32_tensor, .out = bf16_tensor}}),
                 "gemm_bias_act/wgmma: a kernel argument requires bf16");
}

TEST_CASE("a kernel override with another parameter list is rejected at compile time") {
  const cuda::KernelSpec spec =
      cuda::make_kernel_spec<SoftCapArgs>("loss/soft_cap.cu", DType::f32, {{"ROW_COUNT", 1}, {"COLUMN_COUNT", 1}});
  const auto compile_with_parameters = [&](const char* declarations, const char* parameters) {
    const std::string text = fmt::format(
        "#include \"abi/common.h\"\n{}\nusing namespace kiln;\n"
        "extern \"C\" __device__ const LaunchConfig launch_config{{1, 1}};\n"
        "extern \"C\" __global__ void soft_cap({}) {{}}\n",
        declarations, parameters);
    const cuda::Compiler compiler{kSm90Target, cuda::KernelSources().copy_with_file(spec.source_path, text)};
    std::ignore = compiler.compile(spec);
  };
  const char* const includes = "#include \"abi/activation.h\"\n#include \"abi/loss.h\"";
  compile_with_parameters(includes, "SoftCapArgs");
  static_assert(sizeof(ActivationArgs) == sizeof(SoftCapArgs));
  const char* const expected = "must define the kernel void soft_cap(const SoftCapArgs args)";
  for (const char* parameters : {"ActivationArgs", "SoftCapArgs, int", "const SoftCapArgs*", ""})
    CHECK_CONTAINS(expect_invalid_input([&] { compile_with_parameters(includes, parameters); }), expected);
  const char* const redefinition = "namespace kiln { struct SoftCapArgs { float* logits; }; }";
  CHECK_CONTAINS(expect_invalid_input([&] { compile_with_parameters(redefinition, "SoftCapArgs"); }), expected);
}

TEST_CASE("abi/ includes only abi/, and no other kernel source defines an argument struct or a shared enum") {
  const std::regex argument_struct_pattern(R"(struct \w+Args\b.*)");
  const cuda::KernelSources sources;
  for (const auto& [path, source] : sources.get_files()) {
    for (const std::string& line : split_string(source.text, '\n')) {
      const std::string location = fmt::format("{}: {}", path, line);
      INFO(location);
      if (path.starts_with("abi/")) {
        if (line.starts_with("#include")) CHECK(line.starts_with("#include \"abi/"));
      } else if (line.starts_with("struct") || line.starts_with("enum")) {
        CHECK_FALSE(std::regex_match(line, argument_struct_pattern));
        CHECK_FALSE((path.starts_with("math/") && line.starts_with("enum")));
      }
    }
  }
}

TEST_CASE("the layout hash depends on the shared structs and enums but not on comments or whitespace") {
  const cuda::KernelSources sources;
  const auto changes_hash = [&](const char* path, const std::string& old_text, const char* new_text) {
    std::string text = sources.get_files().at(path).text;
    REQUIRE(text.find(old_text) != std::string::npos);
    text.replace(text.find(old_text), old_text.size(), new_text);
    return sources.copy_with_file(path, text).compute_abi_hash() != sources.compute_abi_hash();
  };
  CHECK_FALSE(changes_hash("abi/norm.h", "// optional", "// may be \"null"));
  CHECK_FALSE(changes_hash("abi/norm.h", "float epsilon;", "float /* small */\n  epsilon ;"));
  CHECK(changes_hash("abi/norm.h", "float epsilon;", "double epsilon;"));
  CHECK(changes_hash("abi/norm.h", "\"HAS_BRANCH\"", "\"HAS_ADDEND\""));
  CHECK(changes_hash("abi/fp8.h", "none, e4m3, e5m2", "none, e5m2, e4m3"));
  CHECK(changes_hash("abi/fp8.h", "float amax;", "float amax, amin;"));
  CHECK(changes_hash("abi/activation.h", "  silu,\n", ""));
  CHECK(changes_hash("abi/attention_bounds.h", "alignas(8)", ""));
  CHECK(changes_hash("abi/int8.h", "float mean", "double mean"));

  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("abi/norm.h", "// another comment\n" + sources.get_files().at("abi/norm.h").text);
  CHECK(cuda::KernelSources(temp_dir.get_path()).compute_abi_hash() == sources.compute_abi_hash());
}

TEST_CASE("an override from an earlier kiln version is rejected with a reference to the rename table") {
  const auto check_rejected = [](const char* path, const std::string& text, const char* reason) {
    const TemporaryDirectory temp_dir;
    temp_dir.write_contents(fs::path("custom") / path, text);
    const auto result = temp_dir.run_shell("kiln kernels list --kernels custom");
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, fmt::format("custom/{} {}", path, reason));
    CHECK_CONTAINS(result.err, "the rename table in CHANGELOG.md");
  };
  check_rejected("norm/norm_forward.cu", add_outdated_stamp("int x;\n"), "was exported by a kiln version");
  check_rejected("lib/pack.cuh", add_outdated_stamp("int x;\n") + "int y;\n", "was exported by a kiln version");
  check_rejected("lib/pack.cuh", "int x;\n", "does not override a kernel source");
  check_rejected("abi/arguments.h", "int x;\n", "was modified");
  check_rejected("norm/norm_forward.cu", "#include \"lib/pack.cuh\"\n", "includes lib/pack.cuh, which does not exist");
  check_rejected("norm/norm_forward.cu", "#include \"norm/row_slice.cuh\"\n__global__ void norm_forward() {}\n",
                 "defines a kernel but not its `launch_config`");
}

TEST_CASE("export over an earlier export removes the unedited stale files and keeps all other files") {
  const TemporaryDirectory temp_dir;
  const std::string unedited = add_outdated_stamp("int x;\n");
  const std::string edited = "// edited\n" + unedited;
  for (const char* path : {"lib/sm90/copy.cuh", "abi/arguments.h", "hopper/tiles.cuh", "norm/norm_backward.cu"})
    temp_dir.write_contents(fs::path("custom") / path, unedited);
  const std::map<std::string, std::string> preserved_files = {
      {"custom/norm/norm_forward.cu", edited},         {"custom/hopper/product.cu", edited},
      {"custom/hopper/unstamped.cuh", "int x;\n"},     {"custom/hopper/utf16.h", "\xff\xfe"},
      {"custom/hopper/notes.txt", unedited},           {"custom/nested_export/norm/norm_forward.cu", unedited},
      {"custom/nested_export/lib/pack.cuh", unedited}, {"symlink_target/pack.cuh", unedited},
      {"custom/backup/hopper/tiles.cuh", unedited},    {"custom/copies/mma.cuh", unedited}};
  for (const auto& [path, text] : preserved_files) temp_dir.write_contents(path, text);
  fs::create_directory_symlink("../symlink_target", temp_dir.get_path() / "custom/decode");

  const auto result = temp_dir.run_shell("kiln kernels export custom/");
  REQUIRE_MESSAGE(result.exit_code == 0, result.err);
  for (const auto& entry : preserved_files) CHECK(temp_dir.read_contents(entry.first) == entry.second);
  for (const char* path : {"lib", "abi/arguments.h", "hopper/tiles.cuh"})
    CHECK_FALSE(fs::exists(temp_dir.get_path() / "custom" / path));
  CHECK_CONTAINS(temp_dir.read_contents("custom/norm/norm_backward.cu"), "launch_config");
  CHECK_CONTAINS(result.out, "custom/norm/norm_forward.cu");
  CHECK_CONTAINS(result.out, "custom/hopper/product.cu");
}

}  // namespace kiln::test
