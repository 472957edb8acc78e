// Kernel compilation tests. They require NVRTC but no GPU.
#include <set>

#include "base/json.hpp"
#include "cuda/gemm_autotuner.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "cuda/lowering/registry.hpp"
#include "kernel_tools/op_cases.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

constexpr const char* kChecksumKernelPath = "reduce/checksum.cu";

cuda::CompiledKernel compile_checksum_kernel(const TemporaryDirectory& temp_dir, int sm = 80) {
  make_directories(temp_dir.get_path() / "custom");
  const cuda::Compiler compiler{
      {sm, 100}, cuda::KernelSources(temp_dir.get_path() / "custom"), cuda::DiskCache(temp_dir.get_path() / "cache")};
  return compiler.compile(cuda::get_checksum_kernel_spec());
}

std::string get_embedded_source(const char* path) { return cuda::KernelSources().get_files().at(path).text; }

}  // namespace

TEST_CASE("every kernel compiles for every architecture within the shared memory limit without spills or warnings" *
          use_all_cores()) {
  ModelConfig head_dim_128_dropout_config{
      .hidden_size = 256, .num_layers = 1, .num_heads = 2, .attention_dropout = 0.1F, .residual_dropout = 0.1F};
  const ModelConfig head_dim_128_fp32_config{.hidden_size = 256, .num_layers = 1, .num_heads = 2};
  ModelConfig fast_config = find_preset("fast-124m").value();
  fast_config.num_layers = 1;
  ModelConfig gated_config = fast_config;
  gated_config.gated_mlp = true;
  gated_config.num_heads = 12;
  std::set<std::string> compiled_sources;
  for (const int sm : {75, 80, 86, 89, 90, 100, 120}) {
    const cuda::Compiler compiler{.target = {sm, 132}};
    std::vector<Workload> workloads = {{{.num_layers = 1}, 8, 1024}, {gated_config, 4, 1024, true}};
    if (sm == 86 || sm == 90) workloads.push_back({head_dim_128_dropout_config, 3, 1000});
    if (sm == 90) workloads.push_back({fast_config, 1, 8192});
    std::vector<OpNode> nodes =
        collect_distinct_nodes(workloads, {compiler.target.has_bf16() ? DType::bf16 : DType::f32});
    if (sm == 80 || sm == 86 || sm == 90) {
      for (const OpNode& node :
           collect_distinct_nodes({workloads.front(), {head_dim_128_fp32_config, 3, 1000}}, {DType::f32}))
        nodes.push_back(node);
    }
    if (compiler.target.has_fp8()) {
      for (const OpNode& node : collect_distinct_nodes({workloads.front(), workloads.back()}, {DType::bf16}, true))
        nodes.push_back(node);
    }
    const std::vector<OpCase> cases = enumerate_cases(nodes, cuda::make_variant_registry(compiler.target));
    std::vector<cuda::KernelSpec> specs = cuda::collect_kernel_specs({to_selected_variants(cases)}, compiler.target);
    specs.push_back(cuda::get_checksum_kernel_spec());
    for (const cuda::CompiledKernel& kernel : compiler.compile_all(specs)) {
      INFO(kernel.spec.source_path, " for sm_", sm, " with ", Json(kernel.spec.constants).dump());
      compiled_sources.insert(kernel.spec.source_path);
      CHECK(kernel.register_count > 0);
      CHECK(kernel.register_count * kernel.launch_config.threads_per_block <= 65536);
      CHECK(kernel.spill_bytes == 0);
      CHECK(kernel.warnings.empty());
      CHECK(kernel.smem_bytes <= 1024 * compiler.target.get_max_smem_kib());
    }
  }
  const cuda::KernelSources sources;
  for (const auto& entry : sources.get_files()) {
    if (entry.first.ends_with(".cu") && !entry.first.starts_with("examples/"))
      CHECK_MESSAGE(compiled_sources.contains(entry.first), entry.first);
  }
}

TEST_CASE("the kernel cache hits for unchanged inputs and misses for another architecture or an edited header") {
  const TemporaryDirectory temp_dir;
  const fs::path header =
      temp_dir.write_contents("custom/math/scalar.h", get_embedded_source("math/scalar.h") + "// a\n");
  const cuda::CompiledKernel first_result = compile_checksum_kernel(temp_dir);
  const cuda::CompiledKernel second_result = compile_checksum_kernel(temp_dir);
  CHECK_FALSE(first_result.cached);
  CHECK(second_result.cached);
  CHECK((second_result.cubin == first_result.cubin));
  CHECK(second_result.register_count == first_result.register_count);
  CHECK_FALSE(compile_checksum_kernel(temp_dir, 86).cached);

  const auto modification_time = fs::last_write_time(header);
  temp_dir.write_contents("custom/math/scalar.h", get_embedded_source("math/scalar.h") + "// b\n");
  fs::last_write_time(header, modification_time);
  CHECK_FALSE(compile_checksum_kernel(temp_dir).cached);
}

TEST_CASE("compilation succeeds with a corrupted or unusable kernel cache") {
  const TemporaryDirectory temp_dir;
  const std::string cubin = compile_checksum_kernel(temp_dir).cubin;
  const fs::path entry = expand_glob(temp_dir.get_path() / "cache/*").at(0);
  for (const uintmax_t size : {fs::file_size(entry) - 1, uintmax_t{5}}) {
    fs::resize_file(entry, size);
    CHECK((compile_checksum_kernel(temp_dir).cubin == cubin));
    CHECK(compile_checksum_kernel(temp_dir).cached);
  }
  fs::remove_all(temp_dir.get_path() / "cache");
  temp_dir.write_contents("cache", "a regular file at the path of the cache directory");
  CHECK((compile_checksum_kernel(temp_dir).cubin == cubin));
}

TEST_CASE("eight concurrent processes can create and populate the kernel cache") {
  const TemporaryDirectory temp_dir;
  const auto result = temp_dir.run_shell(
      "for i in 1 2 3 4 5 6 7 8; do (kiln kernels compile checksum cast --arch sm_80 --json >$i.json; echo $?) & done; "
      "wait");
  CHECK(result.out == "0\n0\n0\n0\n0\n0\n0\n0\n");
  const Json report = Json::parse(temp_dir.read_contents("1.json"))["kernels"];
  CHECK(report.size() >= 2);
  for (const char* key : {"name", "source", "cached", "compile_ms", "registers", "shared_bytes", "spill_bytes"})
    CHECK(report[0].contains(key));
  CHECK(std::distance(fs::directory_iterator(temp_dir.get_path() / ".cache"), {}) == std::ssize(report));
}

TEST_CASE("an invalid kernel override is reported and does not fall back to the embedded kernel") {
  const TemporaryDirectory temp_dir;
  const fs::path file =
      temp_dir.write_contents(fs::path("custom") / kChecksumKernelPath, "// one\n// two\nint x = unheard_of;\n");
  const std::string message = expect_invalid_input([&] { compile_checksum_kernel(temp_dir); });
  CHECK_CONTAINS(message, file.string() + "(3)");
  CHECK_CONTAINS(message, "\"unheard_of\" is undefined");

  std::string renamed_source = get_embedded_source(kChecksumKernelPath);
  temp_dir.write_contents(fs::path("custom") / kChecksumKernelPath,
                          renamed_source.insert(renamed_source.find(" checksum(const") + 1, "my_"));
  CHECK_CONTAINS(expect_invalid_input([&] { compile_checksum_kernel(temp_dir); }), "void checksum(");

  temp_dir.write_contents("custom/norm/norm_forwards.cu", "");
  CHECK_CONTAINS(expect_invalid_input([&] { compile_checksum_kernel(temp_dir); }),
                 "did you mean norm/norm_forward.cu?");
}

TEST_CASE("target selection returns the newest compatible architecture or reports the supported range") {
  const cuda::NvrtcInfo nvrtc{.version = 13000, .architectures = {75, 80, 86, 90, 120}};
  CHECK(cuda::select_architecture(90, nvrtc) == 90);
  CHECK(cuda::select_architecture(89, nvrtc) == 86);
  CHECK_CONTAINS(expect_invalid_input([&] { cuda::select_architecture(20, nvrtc); }),
                 "sm_20 is not a target of NVRTC 13.0");
  CHECK_CONTAINS(expect_invalid_input([&] { cuda::select_architecture(999, nvrtc); }),
                 "sm_120; a newer GPU requires a newer NVRTC");
}

TEST_CASE("an NVRTC older than the driver is accepted and a newer one is rejected with both versions") {
  const TemporaryDirectory temp_dir;
  // Builds a stub driver that exports every function kiln references and implements only cuDriverGetVersion.
  const auto compile_with_versions = [&](int driver_version, const char* nvrtc_file_name) {
    return temp_dir.run_shell(fmt::format(
        R"(rm -rf lib; mkdir lib; ln -s '{}' lib/{}
           grep -aoE 'cu[A-Z][A-Za-z0-9_]+' '{}' | sort -u | sed '/^cuDriverGetVersion$/d; s/.*/int &() {{ return 0; }}/' >driver.c
           echo 'int cuDriverGetVersion(int* version) {{ *version = {}; return 0; }}' >>driver.c
           cc -shared -fPIC driver.c -o lib/libcuda.so.1 &&
           KILN_CUDA_PATH=$PWD/lib LD_LIBRARY_PATH=$PWD/lib kiln kernels compile checksum --arch sm_999)",
        cuda::get_nvrtc_info().path.string(), nvrtc_file_name, get_kiln_executable().string(), driver_version));
  };
  const auto newer_nvrtc_result = compile_with_versions(12040, "libnvrtc.so.13");
  CHECK(newer_nvrtc_result.exit_code == 1);
  CHECK_CONTAINS(newer_nvrtc_result.err,
                 "is for CUDA 13, but the driver supports only CUDA 12.4; update the driver, or run: ");
  CHECK_CONTAINS(newer_nvrtc_result.err, "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12");
  CHECK_CONTAINS(compile_with_versions(13020, "libnvrtc.so.12").err, "(driver: CUDA 13.2), which compiles for sm_");
}

TEST_CASE("an NVRTC below the minimum version is skipped") {
  const TemporaryDirectory temp_dir;
  const fs::path supported_nvrtc_path = cuda::get_nvrtc_info().path;
  temp_dir.write_contents("old.c", "int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 2; return 0; }");
  REQUIRE(temp_dir.run_shell("cc -shared -fPIC old.c -o " + supported_nvrtc_path.filename().string()).exit_code == 0);
  CHECK_CONTAINS(temp_dir.run_shell("KILN_CUDA_PATH=$PWD kiln info").out,
                 "to install NVRTC (12.3 or later) and cuBLASLt, run: ");
  CHECK_CONTAINS(
      temp_dir.run_shell(fmt::format("KILN_CUDA_PATH=$PWD:'{}' kiln info", supported_nvrtc_path.parent_path().string()))
          .out,
      supported_nvrtc_path.string());
}

TEST_CASE("info prints one install command for NVRTC and cuBLASLt that also installs pip if it is missing") {
  const TemporaryDirectory temp_dir;
  const auto get_install_command = [&](const char* library) {
    const auto info = temp_dir.run_shell(fmt::format(
        "KILN_CUDA_PATH=/nowhere XDG_DATA_HOME=/data PATH=$PWD/bin '{}' info --json", get_kiln_executable().string()));
    const std::string error_message = Json::parse(info.out)[library]["problem"];
    return error_message.substr(error_message.find("run: "));
  };
  temp_dir.write_contents("bin/apt-get", "");
  CHECK_CONTAINS(get_install_command("nvrtc"), "python3-pip && pip3 install");
  CHECK(get_install_command("nvrtc") == get_install_command("cublaslt"));
  temp_dir.write_contents("bin/pip3", "");
  for (const char* library : {"nvrtc", "nccl"})
    CHECK_CONTAINS(get_install_command(library),
                   "run: unset KILN_CUDA_PATH && pip3 install --upgrade --target '/data/kiln/cuda/");
}

TEST_CASE("NVRTC loads from a directory outside the search path of the dynamic loader") {
  const TemporaryDirectory temp_dir;
  const fs::path nvrtc_directory = cuda::get_nvrtc_info().path.parent_path();
  // When kiln is started through ld.so, LeakSanitizer attributes the loader's allocations to kiln.
  const auto result =
      temp_dir.run_shell(fmt::format("LSAN_OPTIONS=detect_leaks=0 KILN_CUDA_PATH='{}' env -u LD_LIBRARY_PATH "
                                     "ld.so --inhibit-cache '{}' kernels compile checksum --arch sm_80",
                                     nvrtc_directory.string(), get_kiln_executable().string()));
  CHECK_MESSAGE(result.exit_code == 0, result.err);
}

}  // namespace kiln::test
