// Runs the kernel check on every variant and verifies that it detects incorrect results.
#include "cpu/backend.hpp"
#include "kernel_tools/check.hpp"
#include "kernel_tools/op_test_case.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

void check_all_variants(const Device& device) {
  const std::vector<OpCase> cases =
      enumerate_cases(collect_distinct_nodes(make_edge_case_workloads(device.fp8), {device.precision}, device.fp8),
                      device.variant_registry);
  REQUIRE(cases.size() > 200);
  for (const CheckResult& result : check_cases(*device.backend, cases)) {
    CHECK_MESSAGE(result.error_message.empty(), result.op_case.get_name(), ": ", result.error_message, ", on ",
                  format_operands(result.op_case.node.op));
  }
}

}  // namespace

TEST_CASE("every CPU variant matches the reference implementation" * use_all_cores()) {
  check_all_variants(get_cpu_device());
}
GPU_TEST_CASE("every fp32 variant matches the reference implementation") {
  check_all_variants(get_gpu_device(DType::f32));
}
GPU_TEST_CASE("every bf16 variant matches the reference implementation") {
  check_all_variants(get_gpu_device(DType::bf16));
}
TEST_CASE("every emulated FP8 variant matches the reference implementation" * use_all_cores()) {
  check_all_variants(open_device({.device = "cpu", .precision = "fp8", .quiet = true}));
}
GPU_TEST_CASE("every FP8 variant matches the reference implementation") {
  check_all_variants(open_device({.device = "cuda", .precision = "fp8", .quiet = true}));
}

TEST_CASE("the kernel check detects wrong or missing outputs and out-of-bounds or input writes") {
  const Cast original{.source = {0, 0, DType::f32, 1, 5}, .destination = {0, 0, DType::f32, 1, 5}};
  const auto op = std::get<Cast>(GuardedLayout(original, false).op);
  const OpTestCase test_case(original, run_reference);
  const auto get_error_after = [&](const std::function<void(float* input, float* output)>& corrupt) {
    std::vector<std::byte> buffer(test_case.get_initial_buffer().begin(), test_case.get_initial_buffer().end());
    const BufferTable memory{{buffer.data()}};
    op.run_reference(memory);
    corrupt(memory.get_pointer(op.source), memory.get_pointer(op.destination));
    return test_case.compare_outputs(buffer).error_message;
  };
  CHECK(get_error_after([](float*, float*) {}).empty());
  CHECK_CONTAINS(get_error_after([](float*, float* output) { output[2] += 0.001F; }), "to has relative error");
  CHECK_CONTAINS(get_error_after([](float*, float* output) { output[4] = NAN; }), "NaN");
  CHECK_CONTAINS(get_error_after([](float*, float* output) { output[5] = 0; }), "past the end of to");
  CHECK_CONTAINS(get_error_after([](float*, float* output) { output[-1] = 0; }), "before the start of to");
  CHECK_CONTAINS(get_error_after([](float* input, float*) { input[0] = 0; }), "modified its input from");
  CHECK_CONTAINS(test_case.compare_outputs(test_case.get_initial_buffer()).error_message, "not fully written");
}

GPU_TEST_CASE("the kernel check fails for an incorrect kernel override") {
  const TemporaryDirectory temp_dir;
  std::string text = cuda::KernelSources().get_files().at("norm/norm_forward.cu").text;
  const size_t offset = text.find("+ bias[i]");
  REQUIRE(offset != std::string::npos);
  temp_dir.write_contents("custom/norm/norm_forward.cu", text.replace(offset, 1, "-"));
  const auto result = temp_dir.run_shell("kiln kernels check --model tiny --kernels custom --precision bf16");
  CHECK(result.exit_code == 1);
  CHECK_CONTAINS(result.out, "FAIL norm/");
  CHECK_CONTAINS(result.out, "ok   norm_backward/");
}

}  // namespace kiln::test
