#include "ops/layers/gemm.hpp"

#include <array>
#include <numeric>

#include "base/fp8.hpp"

namespace kiln {

Operands Gemm::get_operands() {
  return {{a_transposed ? "a^T" : "a", &a, Access::read},
          {b_transposed ? "b^T" : "b", &b, Access::read},
          {"bias", &bias, Access::read},
          {"residual", &residual, Access::read},
          {"out", &out, get_output_access(accumulate)},
          {"a_scale", &a_scale, Access::read},
          {"b_scale", &b_scale, Access::read}};
}

Gemm Gemm::get_batch_entry(i64 batch_index) const {
  Gemm entry = *this;
  entry.batch_count = 1;
  for (Tensor* tensor : {&entry.a, &entry.b, &entry.residual, &entry.out})
    *tensor = tensor->slice_rows(batch_index * (tensor->row_count / batch_count), tensor->row_count / batch_count);
  return entry;
}

void Gemm::run_dequantized(const BufferTable& memory, void (*run_gemm)(const Gemm&, const BufferTable&)) const {
  Gemm fp32_gemm = *this;
  BufferTable extended_memory = memory;
  const auto dequantize = [&](Tensor& tensor, Tensor& tensor_scale) {
    const Fp8Codec codec(tensor.dtype);
    std::array<float, 256> lookup_table{};
    for (size_t byte = 0; byte < lookup_table.size(); ++byte)
      lookup_table[byte] = codec.decode(byte) * memory.get_pointer<Fp8Scale>(tensor_scale)->scale_inv;
    const u8* const bytes = memory.get_pointer<u8>(tensor);
    std::vector<float> values(tensor.size());
    std::transform(bytes, bytes + tensor.size(), values.begin(), [&](u8 byte) { return lookup_table[byte]; });
    tensor = {static_cast<int>(extended_memory.buffers.size()), 0, DType::f32, tensor.row_count, tensor.column_count};
    tensor_scale = {};
    extended_memory.buffers.push_back(reinterpret_cast<std::byte*>(values.data()));
    return values;
  };
  const std::vector<float> a_values = dequantize(fp32_gemm.a, fp32_gemm.a_scale);
  const std::vector<float> b_values = dequantize(fp32_gemm.b, fp32_gemm.b_scale);
  run_gemm(fp32_gemm, extended_memory);
}

void Gemm::run_reference(const BufferTable& memory) const {
  if (a_scale)
    return run_dequantized(memory, [](const Gemm& fp32_gemm, const BufferTable& dequantized_memory) {
      fp32_gemm.run_reference(dequantized_memory);
    });
  if (batch_count > 1) {
    for (i64 batch_index = 0; batch_index < batch_count; ++batch_index)
      get_batch_entry(batch_index).run_reference(memory);
    return;
  }
  const float* a_values = memory.get_pointer(a);
  const float* b_values = memory.get_pointer(b);
#pragma omp parallel for
  for (i64 i = 0; i < out.row_count; ++i) {
    std::vector<double> sums(out.column_count);
    if (bias) sums.assign(memory.get_pointer(bias), memory.get_pointer(bias) + out.column_count);
    for (i64 j = 0; residual && j < out.column_count; ++j)
      sums[j] += residual_scale * memory.get_pointer(residual)[i * out.column_count + j];
    std::vector<double> a_row(get_k());
    for (i64 k = 0; k < get_k(); ++k)
      a_row[k] = scale * (a_transposed ? a_values[k * a.column_count + i] : a_values[i * a.column_count + k]);
    // Both branches read b in memory order.
    for (i64 b_row_index = 0; b_row_index < (b_transposed ? out.column_count : get_k()); ++b_row_index) {
      const float* b_row = b_values + b_row_index * b.column_count;
      if (b_transposed) {
        sums[b_row_index] += std::transform_reduce(a_row.begin(), a_row.end(), b_row, 0.0);
      } else {
        const double a_value = a_row[b_row_index];
        for (double& sum : sums) sum += a_value * *b_row++;
      }
    }
    store_sums(sums, memory.get_pointer(out) + i * out.column_count, accumulate);
  }
}

void Gemm::make_test_inputs(const BufferTable& memory) const {
  // Scale the outputs to about 1, so that large sums do not mask a missing bias or a wrong activation.
  const float inv_sqrt_k = 1 / std::sqrt(static_cast<float>(get_k()));
  if (a_scale) {
    *memory.get_pointer<Fp8Scale>(a_scale) = {.scale_inv = 0.5F};
    *memory.get_pointer<Fp8Scale>(b_scale) = {.scale_inv = std::exp2(std::round(std::log2(inv_sqrt_k / 2)))};
    return;
  }
  for (float& value : std::span(memory.get_pointer(b), b.size())) value *= inv_sqrt_k;
}

Operands GemmBiasAct::get_operands() {
  Operands operands = gemm.get_operands();
  operands.push_back({"derivative", &derivative, Access::write});
  return operands;
}

void GemmBiasAct::run_reference(const BufferTable& memory) const {
  gemm.run_reference(memory);
  for (i64 i = 0; i < gemm.out.size(); ++i) {
    const ActivationResult result = apply_activation(activation, memory.get_pointer(gemm.out)[i]);
    memory.get_pointer(gemm.out)[i] = result.value;
    if (derivative) memory.get_pointer(derivative)[i] = result.derivative;
  }
}

void GemmBiasAct::make_test_inputs(const BufferTable& memory) const {
  // Inputs on these grids make every sum exact, so all variants agree at discontinuities of the derivative.
  const auto round_to_grid = [&](const Tensor& tensor, float scale, float steps_per_unit) {
    for (float& value : std::span(memory.get_pointer(tensor), tensor.size()))
      value = std::round(value * scale * steps_per_unit) / steps_per_unit;
  };
  round_to_grid(gemm.bias, 1, 16);
  if (gemm.a_scale) return gemm.make_test_inputs(memory);  // FP8 test inputs are small integers
  round_to_grid(gemm.a, 1, 8);
  round_to_grid(gemm.b, 1 / std::sqrt(static_cast<float>(gemm.get_k())), 128);
}

Operands GemmBiasActBackward::get_operands() {
  Operands operands = gemm.get_operands();
  operands.push_back({"derivative", &derivative, Access::read});
  operands.push_back({"d_bias", &d_bias, get_output_access(accumulate_bias)});
  return operands;
}

void GemmBiasActBackward::run_reference(const BufferTable& memory) const {
  gemm.run_reference(memory);
  for (i64 i = 0; i < derivative.size(); ++i) memory.get_pointer(gemm.out)[i] *= memory.get_pointer(derivative)[i];
  sum_columns(memory, gemm.out, d_bias, accumulate_bias);
}

}  // namespace kiln
