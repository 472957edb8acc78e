#include "ops/fp8.hpp"

#include "base/fp8.hpp"

namespace kiln {

Operands Fp8Copy::append_operands(Operands operands) {
  operands.insert(
      operands.end(),
      {{"fp8", &row_major, Access::write}, {"fp8^T", &transposed, Access::write}, {"scale", &scale, Access::update}});
  return operands;
}

void Fp8Copy::store_quantized(const BufferTable& memory, const float* values) const {
  Fp8Scale& state = *memory.get_pointer<Fp8Scale>(scale);
  const Fp8Codec codec(row_major.dtype);
  float amax = state.amax;
#pragma omp parallel for reduction(max : amax)
  for (i64 first_row = 0; first_row < transposed.column_count; first_row += kFp8RowAlignment) {
    for (i64 c = 0; c < row_major.column_count; ++c) {
      for (i64 r = first_row; r < first_row + kFp8RowAlignment; ++r) {
        const float value = r < row_major.row_count ? values[r * row_major.column_count + c] : 0;
        const u8 byte = codec.encode(value * state.scale);
        amax = std::max(amax, std::abs(value));
        memory.get_pointer<u8>(transposed)[c * transposed.column_count + get_fp8_interleaved_index(r)] = byte;
        if (r < row_major.row_count)
          memory.get_pointer<u8>(row_major)[r * row_major.column_count + get_fp8_interleaved_index(c)] = byte;
      }
    }
  }
  state.amax = amax;
}

void Fp8Copy::make_test_scale(const BufferTable& memory) const {
  *memory.get_pointer<Fp8Scale>(scale) = {.scale_inv = 0.25F, .scale = 4, .amax_history = 1, .amax = 0.125F};
}

Operands UpdateFp8Scales::get_operands() {
  return {{"forward_scales", &forward_scales, Access::update},
          {"gradient_scales", &gradient_scales, Access::update},
          {"status", &status, Access::write}};
}

void UpdateFp8Scales::run_reference(const BufferTable& memory) const {
  Fp8ScaleStatus total{};
  for (const auto& [scales, format] :
       {std::pair(forward_scales, Fp8Format::e4m3), std::pair(gradient_scales, Fp8Format::e5m2)}) {
    for (Fp8Scale& state : std::span(memory.get_pointer<Fp8Scale>(scales), scales.row_count)) {
      const Fp8ScaleStatus tensor_status = update_fp8_scale(state, format);
      total = {total.saturated_count + tensor_status.saturated_count,
               total.underflow_count + tensor_status.underflow_count};
    }
  }
  *memory.get_pointer<Fp8ScaleStatus>(status) = total;
}

void UpdateFp8Scales::make_test_inputs(const BufferTable& memory) const {
  for (const Tensor& scales : {forward_scales, gradient_scales}) {
    for (float& value : std::span(memory.get_pointer(scales), scales.size())) value = std::exp2(4 * value + 6);
  }
}

}  // namespace kiln
