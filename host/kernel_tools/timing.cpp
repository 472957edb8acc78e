#include "kernel_tools/timing.hpp"

#include <algorithm>

#include "base/statistics.hpp"
#include "kernel_tools/op_test_case.hpp"

namespace kiln {
namespace {

/// More than twice the L2 cache of any GPU. Reading this many floats evicts an op's operands and, unlike a write,
/// leaves no dirty cache lines.
constexpr i64 kCacheFlushElements = i64{64} << 20;

OpCase make_default_case(const Op& op, const Device& device) {
  return enumerate_cases({{"", op}}, device.variant_registry).at(0);
}

/// Returns cases that fill the op's floating-point inputs with random values: all of them with `all_inputs`, otherwise
/// only the non-fp32 inputs that the op updates in place.
std::vector<OpCase> make_input_init_cases(Op op, bool all_inputs, const Device& device) {
  std::vector<OpCase> cases;
  for (const auto& [name, tensor, access] : get_operands(op)) {
    const bool is_float =
        tensor->dtype == DType::f32 || tensor->dtype == DType::bf16 || (is_fp8(tensor->dtype) && device.is_gpu());
    // An fp32 accumulator may grow harmlessly. Other in-place operands would decay to zeros, which run faster.
    const bool may_decay = access == Access::update && tensor->dtype != DType::f32;
    if (!is_float || access == Access::write || (!all_inputs && !may_decay)) continue;
    const bool is_positive = tensor->dtype == DType::f32 && count_flops(op) == 0;  // statistics, variances and norms
    const float stddev = is_positive || name == "lm_head" ? 0.1F : 0.5F;           // keeps LM head losses realistic
    const InitNormal init_op{*tensor, random_bits(0, tensor->offset), is_positive ? 1.0F : 0.0F, stddev};
    cases.push_back(make_default_case(init_op, device));
  }
  if (const auto producer = find_input_producer(op); producer && all_inputs)
    cases.push_back(make_default_case(*producer, device));
  return cases;
}

}  // namespace

double time_case(const Device& device, const OpCase& timed_case, double warmup_seconds) {
  Backend& backend = *device.backend;
  GuardedLayout layout(timed_case.node.op, false);
  const Tensor flush_tensor{0, layout.total_bytes + kAlignment, DType::f32, 1,
                            device.is_gpu() ? kCacheFlushElements : kCacheFlushElements / 4};
  const std::vector<OpCase> setup_cases = make_input_init_cases(layout.op, true, device);
  std::vector<OpCase> reset_cases = make_input_init_cases(layout.op, false, device);
  reset_cases.push_back(
      make_default_case(Sum{.values = flush_tensor, .total = {0, layout.total_bytes, DType::f32, 1, 1}}, device));
  const std::vector<OpCase> measured_cases = {
      {{timed_case.node.label, layout.op}, timed_case.variant, timed_case.workspace_bytes}};

  i64 workspace_bytes = std::max(timed_case.workspace_bytes, reset_cases.back().workspace_bytes);
  for (const OpCase& op_case : setup_cases) workspace_bytes = std::max(workspace_bytes, op_case.workspace_bytes);
  const i64 buffer_bytes = flush_tensor.offset + flush_tensor.get_size_bytes();
  const auto allocation = backend.allocate(buffer_bytes + workspace_bytes);
  const BufferTable buffer_table{{allocation.get()}, allocation.get() + buffer_bytes};
  const std::vector<Runnable> runnables = backend.bind_ops(
      {to_selected_variants(setup_cases), to_selected_variants(reset_cases), to_selected_variants(measured_cases)},
      buffer_table);
  backend.fill(allocation.get(), 0, buffer_bytes);
  upload_test_indices(layout, backend, allocation.get());
  runnables[0]();

  const auto time_rounds = [&](i64 round_count) {
    std::vector<Runnable> sequence;
    for (i64 i = 0; i < round_count; ++i) sequence.insert(sequence.end(), {runnables[1], runnables[2]});
    return backend.measure_seconds(sequence);
  };
  const std::vector<double> calibration_seconds = time_rounds(2);
  const i64 round_count =
      std::clamp<i64>(std::lround(2 * warmup_seconds / (calibration_seconds[2] + calibration_seconds[3])), 2, 400);
  const std::vector<double> seconds = time_rounds(round_count);
  std::vector<double> samples;
  for (i64 i = round_count / 2; i < round_count; ++i) samples.push_back(seconds[2 * i + 1]);
  return compute_median(samples);
}

double Roofline::get_min_seconds(const Op& op) const {
  Op op_copy = op;
  const Operands operands = get_operands(op_copy);
  // Tensor cores have twice the throughput in FP8.
  const bool reads_fp8 = !operands.empty() && is_fp8(operands.front().tensor->dtype);
  return std::max(count_flops(op) / flops_per_second / (reads_fp8 ? 2 : 1),
                  static_cast<double>(count_memory_bytes(op)) / bytes_per_second);
}

Roofline measure_roofline(const Device& device) {
  constexpr double kWarmupSeconds = 0.15;
  const i64 matrix_size = !device.is_gpu() ? 2048 : device.precision == DType::bf16 ? 8192 : 4096;
  const Tensor matrix{0, 0, device.precision, matrix_size, matrix_size};
  const Gemm gemm{.a = matrix, .b = matrix, .out = matrix, .b_transposed = true};
  const Sum read_op{.values = {0, 0, DType::f32, 1, (device.is_gpu() ? 4 : 1) * kCacheFlushElements},
                    .total = {0, 0, DType::f32, 1, 1}};
  return {gemm.count_flops() / time_case(device, make_default_case(gemm, device), kWarmupSeconds),
          static_cast<double>(read_op.values.get_size_bytes()) /
              time_case(device, make_default_case(read_op, device), kWarmupSeconds / 10)};
}

}  // namespace kiln
