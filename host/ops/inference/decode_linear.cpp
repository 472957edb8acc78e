#include "ops/inference/decode_linear.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace kiln {

Operands DecodeLinear::get_operands() {
  return {{"x", &x, Access::read},
          {"norm_weight", &norm_weight, Access::read},
          {"norm_bias", &norm_bias, Access::read},
          {"weights", &weights, Access::read},
          {"scales", &scales, Access::read},
          {"row_offsets", &row_offsets, Access::read},
          {"bias", &bias, Access::read},
          {"residual", &residual, Access::read},
          {"out", &out, Access::write}};
}

std::vector<float> DecodeLinear::compute_normalized_input(const BufferTable& memory,
                                                          void (*run_norm)(const Norm&, const BufferTable&)) const {
  std::vector<float> values(memory.get_pointer(x), memory.get_pointer(x) + x.size());
  if (!norm_weight) return values;
  std::vector<float> stats(2 * x.row_count);
  BufferTable extended_memory = memory;
  const auto register_buffer = [&](std::vector<float>& storage) {
    extended_memory.buffers.push_back(reinterpret_cast<std::byte*>(storage.data()));
    return Tensor{static_cast<int>(extended_memory.buffers.size()) - 1, 0, DType::f32, x.row_count,
                  std::ssize(storage) / x.row_count};
  };
  const Norm norm{.x = x,
                  .weight = norm_weight,
                  .bias = norm_bias,
                  .out = register_buffer(values),
                  .stats = register_buffer(stats),
                  .epsilon = epsilon,
                  .subtract_mean = subtract_mean};
  run_norm(norm, extended_memory);
  return values;
}

void DecodeLinear::run_reference(const BufferTable& memory) const {
  const std::vector<float> values = compute_normalized_input(
      memory, [](const Norm& norm, const BufferTable& norm_memory) { norm.run_reference(norm_memory); });
#pragma omp parallel for
  for (i64 column = 0; column < out.column_count; ++column) {
    const Tensor weight_row = weights.slice_rows(column, 1);
    for (i64 row = 0; row < out.row_count; ++row) {
      const float* input = &values[row * get_k()];
      const auto dot = [&](const auto* weight_values) {
        return std::inner_product(input, input + get_k(), weight_values, 0.0);
      };
      double sum = scales ? dot(memory.get_pointer<i8>(weight_row)) * memory.get_pointer(scales)[column]
                          : dot(memory.get_pointer(weight_row));
      if (row_offsets) sum += memory.get_pointer(row_offsets)[row];
      if (bias) sum += memory.get_pointer(bias)[column];
      const i64 offset = row * out.column_count + column;
      memory.get_pointer(out)[offset] = apply_activation(activation, static_cast<float>(sum)).value;
      if (residual) memory.get_pointer(out)[offset] += memory.get_pointer(residual)[offset];
    }
  }
}

void DecodeLinear::make_test_inputs(const BufferTable& memory) const {
  // Scale the outputs to about 1, so that large sums do not mask a missing bias or a wrong activation.
  constexpr float kTypicalInt8 = 74;
  const float scale = 1 / std::sqrt(static_cast<float>(get_k())) / (scales ? kTypicalInt8 : 1);
  const Tensor& scaled_tensor = scales ? scales : weights;
  for (float& value : std::span(memory.get_pointer(scaled_tensor), scaled_tensor.size())) value *= scale;
}

}  // namespace kiln
