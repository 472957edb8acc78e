#include "base/json.hpp"
#include "cuda/jit/tunables.hpp"
#include "kernel_tools/launch_arguments.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

constexpr const char* kNormKernelPath = "custom/norm/norm_forward.cu";

struct ExportedKernelsFixture : TemporaryDirectory {
  ExportedKernelsFixture() { REQUIRE(run_shell("kiln kernels export custom").exit_code == 0); }

  void replace_in_file(const char* file, const std::string& old_text, const std::string& new_text) const {
    std::string text = read_contents(file);
    REQUIRE(text.find(old_text) != std::string::npos);
    write_contents(file, text.replace(text.find(old_text), old_text.size(), new_text));
  }

  [[nodiscard]] std::vector<std::string> list_overrides() const {
    const cuda::KernelSources sources(get_path() / "custom");
    std::vector<std::string> paths;
    for (const auto& [name, source] : sources.get_files()) {
      if (source.overridden) paths.push_back(name);
    }
    return paths;
  }
};

}  // namespace

TEST_CASE("exported kernels override nothing until edited and a second export preserves edits") {
  const ExportedKernelsFixture fixture;
  CHECK(fixture.list_overrides().empty());
  fixture.run_shell(R"(sed -i 's/$/\r/; 1s/^/\xef\xbb\xbf/' custom/common/vector_io.cuh)");
  CHECK(fixture.list_overrides().empty());

  fixture.replace_in_file(kNormKernelPath, "using namespace", "// edited\nusing namespace");
  const std::string edited = fixture.read_contents(kNormKernelPath);
  fs::remove(fixture.get_path() / "custom/optimizer/cast.cu");
  CHECK_CONTAINS(fixture.run_shell("kiln kernels export custom").out,
                 std::string("Kept modified file ") + kNormKernelPath);
  CHECK(fixture.read_contents(kNormKernelPath) == edited);
  CHECK(fs::exists(fixture.get_path() / "custom/optimizer/cast.cu"));
  CHECK(fixture.list_overrides() == std::vector<std::string>{"norm/norm_forward.cu"});
  CHECK_CONTAINS(fixture.run_shell("KILN_KERNELS=custom kiln plan --arch sm_80").err,
                 std::string("override ") + kNormKernelPath);
  CHECK_CONTAINS(fixture.run_shell("kiln plan --kernels custom --device cpu").err, "not in use");
}

TEST_CASE("export removes only the unedited files of kernels that no longer exist") {
  const ExportedKernelsFixture fixture;
  fixture.run_shell("cd custom/optimizer; cp cast.cu obsolete.cu; cp cast.cu edited.cu; echo '// edited' >>edited.cu");
  REQUIRE(fixture.run_shell("kiln kernels export custom").exit_code == 0);
  CHECK(!fs::exists(fixture.get_path() / "custom/optimizer/obsolete.cu"));
  CHECK(fs::exists(fixture.get_path() / "custom/optimizer/edited.cu"));
  REQUIRE(fixture.run_shell("kiln kernels export .").exit_code == 0);
  CHECK(fs::exists(fixture.get_path() / "custom/optimizer/cast.cu"));
}

TEST_CASE("an edited header overrides the kernels that include it and can include a new header") {
  const ExportedKernelsFixture fixture;
  fixture.write_contents("custom/norm/extra.cuh", "#pragma once\n");
  CHECK_CONTAINS(expect_invalid_input([&] { std::ignore = fixture.list_overrides(); }),
                 "extra.cuh does not override a kernel source");
  fixture.replace_in_file("custom/norm/row_slice.cuh", "#pragma once", "#pragma once\n#include \"norm/extra.cuh\"");
  const Json kernels =
      Json::parse(fixture.run_shell("kiln kernels list norm_forward cast --kernels custom --json").out)["kernels"];
  CHECK(kernels[0]["overridden"] == true);
  CHECK(kernels[1]["overridden"] == false);

  fixture.write_contents("custom/norm/norm_forward.cu.txt", "");
  const auto result = fixture.run_shell(
      "kiln kernels compile norm_forward --model tiny --arch sm_80 --precision bf16 --kernels custom --out asm");
  CHECK_MESSAGE(result.exit_code == 0, result.err);
  CHECK_CONTAINS(result.err, "ignoring custom/norm/norm_forward.cu.txt");
  CHECK_CONTAINS(read_file(expand_glob(fixture.get_path() / "asm/norm_forward*.ptx").at(0)), ".entry norm_forward");
  CHECK(read_file(expand_glob(fixture.get_path() / "asm/norm_forward*.cubin").at(0)).starts_with("\177ELF"));
}

TEST_CASE("an override exported with a different argument layout is rejected") {
  const ExportedKernelsFixture fixture;
  fixture.replace_in_file(kNormKernelPath, "layout=", "layout=0");
  CHECK(fixture.list_overrides().empty());
  fixture.replace_in_file(kNormKernelPath, "using namespace", "// edited\nusing namespace");
  CHECK_CONTAINS(expect_invalid_input([&] { std::ignore = fixture.list_overrides(); }),
                 "norm_forward.cu was exported by a kiln version with a different kernel argument layout");
  fs::remove(fixture.get_path() / kNormKernelPath);
  fixture.replace_in_file("custom/abi/norm.h", "float epsilon", "double epsilon");
  CHECK_CONTAINS(expect_invalid_input([&] { std::ignore = fixture.list_overrides(); }), "abi/norm.h was modified");
}

TEST_CASE("tunings enumerate all combinations of the declared values starting with the current one") {
  const std::string text =
      "constexpr int kA = 16;  // tune: 8 16\nconstexpr int kB = 1;\n  constexpr bool kC = true; // tune: false, "
      "true\n";
  const std::vector<cuda::TuningConfig> tunings = cuda::enumerate_tuning_configs(text);
  REQUIRE(tunings.size() == 4);
  CHECK(tunings[0].text == text);
  CHECK(tunings[3].description == "kA=8 kC=false");
  CHECK(tunings[3].text ==
        "constexpr int kA = 8;  // tune: 8 16\nconstexpr int kB = 1;\n  constexpr bool kC = false; // tune: false, "
        "true\n");
}

TEST_CASE("standalone kernel arguments are parsed according to their declared types") {
  CHECK(KernelArgument::parse("u64=18446744073709551615").format_element(0) == "18446744073709551615");
  CHECK(KernelArgument::parse("f32=-1.5").value.bytes.size() == 4);
  CHECK(KernelArgument::parse("bf16[5]=iota").format_element(4) == "4");
  CHECK(KernelArgument::parse("i32[5]=7,8").format_element(3) == "8");
  CHECK(KernelArgument::parse("host:u8[3]").value.kind == cuda::StandaloneArgument::host_buffer);
  CHECK(parse_dimensions("4,2") == std::array<unsigned, 3>{4, 2, 1});
  for (const char* invalid_argument :
       {"f32", "f16=1", "u8=256", "i32=1.5", "f32[0]", "f32[1]=1,2", "f32[9999999999]", "host:i32=1", "f32[2]="}) {
    CHECK_CONTAINS(expect_invalid_input([&] { KernelArgument::parse(invalid_argument); }), invalid_argument);
  }
  expect_invalid_input([] { parse_dimensions("0"); });
}

TEST_CASE("the kernel tools run on the CPU and reject an unknown variant name") {
  const TemporaryDirectory temp_dir;
  const auto run_json = [&](const std::string& command) {
    return Json::parse(temp_dir.run_shell(command + " --device cpu --model tiny --batch 1 --json").out);
  };
  CHECK(run_json("kiln kernels check attention_backward")["variants"].size() == 1);
  CHECK(run_json("kiln kernels bench linear_cross_entropy --seconds 0")["cases"][0]["uses"] == 1);
  CHECK_CONTAINS(temp_dir.run_shell("kiln kernels check adamw/simdd --device cpu").err, "did you mean adamw/simd?");

  const Json profile = run_json("kiln profile --trace trace.json");
  double layer_total_ms = 0;
  for (const Json& row : profile["by_layer"]) layer_total_ms += row["ms"].get<double>();
  CHECK(layer_total_ms == doctest::Approx(profile["total_ms"].get<double>()));
  CHECK(profile["by_layer"].size() == 8);  // embedding, four blocks, ln_f, LM head, optimizer
  CHECK(Json::parse(temp_dir.read_contents("trace.json"))["traceEvents"][1]["name"] == "forward");
}

TEST_CASE("kernels bench --decode benchmarks the ops of a decode step") {
  const TemporaryDirectory temp_dir;
  const std::string bench_command = "kiln kernels bench --device cpu --model tiny --batch 2 --seconds 0 --json --int8 ";
  const Json cases =
      Json::parse(temp_dir.run_shell(bench_command + "--decode decode_attention decode_linear").out)["cases"];
  std::map<std::string, i64> use_counts;
  for (const Json& entry : cases) use_counts[entry["name"]] += entry["uses"].get<i64>();
  CHECK(use_counts["decode_attention/simd"] == 4);
  CHECK(use_counts["decode_linear/simd"] == 4 * 4 + 1);  // 4 per layer, plus the LM head
  CHECK_CONTAINS(cases[0]["operands"], "weights:int8");
  CHECK_CONTAINS(temp_dir.run_shell(bench_command).err, "add --decode");
}

GPU_TEST_CASE("kernels run executes the example kernels and a PTX file") {
  const ExportedKernelsFixture fixture;
  CHECK_CONTAINS(fixture.run_shell("kiln kernels run custom/examples/hello.cu --grid 2 --block 3").out,
                 "Hello from thread 2 of block 1");
  const std::string vector_add_command =
      "kiln kernels run custom/examples/vector_add.cu --grid 4 --block 256 'f32[1000]=iota' 'f32[1000]=0.5' ";
  CHECK_CONTAINS(fixture.run_shell(vector_add_command + "'host:f32[1000]' u32=1000").out,
                 "argument 3, f32[1000]: 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 ... 999.5");
  CHECK_CONTAINS(fixture.run_shell(vector_add_command + "u32=1000").err, "expects arguments of [8, 8, 8, 4] bytes");
  fixture.write_contents(
      "seven.ptx",
      ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry seven(.param .u64 p) {\n.reg .u64 a;\n"
      "ld.param.u64 a, [p];\nst.global.u32 [a], 7;\nret;\n}\n");
  CHECK_CONTAINS(fixture.run_shell("kiln kernels run seven.ptx 'i32[2]'").out, "i32[2]: 7 0");
}

GPU_TEST_CASE("kernels tune discards an incorrect tuning and saves the fastest correct one") {
  const ExportedKernelsFixture fixture;
  fixture.replace_in_file(kNormKernelPath, "using namespace kiln;",
                          "using namespace kiln;\nconstexpr int kSleepCount = 50;  // tune: 0 1");
  fixture.replace_in_file(kNormKernelPath, "  const DropoutMask mask",
                          "  if (kSleepCount == 0) return;\n"
                          "  for (int i = 1; i < kSleepCount; ++i) __nanosleep(9000);\n"
                          "  const DropoutMask mask");
  const auto result = fixture.run_shell("kiln kernels tune norm_forward --model tiny --kernels custom --seconds 0");
  CHECK_MESSAGE(result.exit_code == 0, result.err);
  CHECK_CONTAINS(result.out, "kSleepCount=0 kRows=4: incorrect results");
  CHECK_CONTAINS(fixture.read_contents(kNormKernelPath), "kSleepCount = 1;");
}

}  // namespace kiln::test
