// Tests the fast-math GELU of the optimized variants at inputs whose exponentials overflow.
#include "graph/executable.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

void check_gelu_tails(const Device& device, Activation activation) {
  constexpr std::array kInputs = {0.0F, 11.0F, -11.0F, 30.0F, -30.0F, 10000.0F, -10000.0F};
  constexpr i64 kMatrixSize = 256;
  Program program;
  const auto make_matrix = [&](i64 row_count, DType dtype) {
    return program.create_tensor("", Lifetime::persistent, dtype, row_count, kMatrixSize);
  };
  const auto make_operand = [&](i64 row_count) { return make_matrix(row_count, device.precision); };
  // Operands A and B are zero, so each row of the GEMM result equals the bias.
  const GemmBiasAct op{{.a = make_operand(kMatrixSize),
                        .b = make_operand(kMatrixSize),
                        .bias = make_operand(1),
                        .out = make_operand(kMatrixSize),
                        .b_transposed = true},
                       make_operand(kMatrixSize),
                       activation};
  const GraphId graph_id = program.begin_graph("activate");
  program.record_op("activate", op);
  const Executable executable(*device.backend, program, make_plan(program, device.variant_registry));

  const bool is_bf16 = device.precision == DType::bf16;
  const auto read_element = [&](const Tensor& tensor, size_t index) {
    if (!is_bf16) return executable.download(tensor)[index];
    std::vector<bf16> values(tensor.size());
    executable.download_async(tensor, std::span(values))();
    return to_float(values[index]);
  };
  std::array<bf16, kInputs.size()> bf16_inputs{};
  std::ranges::transform(kInputs, bf16_inputs.begin(), to_bf16);
  is_bf16 ? executable.upload(op.gemm.bias, std::span<bf16>(bf16_inputs))
          : executable.upload(op.gemm.bias, std::span<const float>(kInputs));
  executable.run_graph(graph_id);
  for (size_t i = 0; i < kInputs.size(); ++i) {
    const float x = read_element(op.gemm.bias, i);
    INFO("x = ", x);
    CHECK(x == doctest::Approx(kInputs[i]).epsilon(0.01));
    CHECK(read_element(op.gemm.out, i) == doctest::Approx(std::max(x, 0.0F)).epsilon(1e-3));
    CHECK(read_element(op.derivative, i) == doctest::Approx(x == 0 ? 0.5 : x > 0 ? 1 : 0).epsilon(1e-3));
  }
}

void check_gelu_tanh_and_erf(const Device& device) {
  for (const Activation activation : {Activation::gelu_tanh, Activation::gelu_erf})
    check_gelu_tails(device, activation);
}

}  // namespace

TEST_CASE("GELU is finite for large |x| and its derivative approaches 0 or 1") {
  check_gelu_tanh_and_erf(get_cpu_device());
}
GPU_TEST_CASE("GELU is finite for large |x| and its derivative approaches 0 or 1") {
  for (const DType precision : {DType::f32, DType::bf16}) check_gelu_tanh_and_erf(get_gpu_device(precision));
}

}  // namespace kiln::test
