#include "ops/layers/gated_activation.hpp"

#include "ops/reduce.hpp"

namespace kiln {

void GatedActivation::run_reference(const BufferTable& memory) const {
  const i64 intermediate_size = out.column_count;
#pragma omp parallel for
  for (i64 row = 0; row < out.row_count; ++row) {
    const float* x_row = memory.get_pointer(x.slice_rows(row, 1));
    float* out_row = memory.get_pointer(out.slice_rows(row, 1));
    for (i64 c = 0; c < intermediate_size; ++c)
      out_row[c] = apply_activation(activation, x_row[c]).value * x_row[intermediate_size + c];
  }
}

Operands GatedActivationBackward::get_operands() {
  return {{"x", &x, Access::read},
          {"d_out", &d_out, Access::read},
          {"d_x", &d_x, Access::write},
          {"d_bias", &d_bias, get_output_access(accumulate_bias)}};
}

void GatedActivationBackward::run_reference(const BufferTable& memory) const {
  const i64 intermediate_size = d_out.column_count;
#pragma omp parallel for
  for (i64 row = 0; row < x.row_count; ++row) {
    const float* x_row = memory.get_pointer(x.slice_rows(row, 1));
    const float* d_out_row = memory.get_pointer(d_out.slice_rows(row, 1));
    float* d_x_row = memory.get_pointer(d_x.slice_rows(row, 1));
    for (i64 c = 0; c < intermediate_size; ++c) {
      const ActivationResult gate = apply_activation(activation, x_row[c]);
      d_x_row[c] = d_out_row[c] * gate.derivative * x_row[intermediate_size + c];
      d_x_row[intermediate_size + c] = d_out_row[c] * gate.value;
    }
  }
  sum_columns(memory, d_x, d_bias, accumulate_bias);
}

}  // namespace kiln
