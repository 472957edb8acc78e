#include "ops/layers/norm.hpp"

#include <cmath>

#include "ops/reduce.hpp"

namespace kiln {

Operands Norm::get_operands() {
  return {{"x", &x, Access::read},       {"branch", &branch, Access::read},       {"weight", &weight, Access::read},
          {"bias", &bias, Access::read}, {"state", &dropout.state, Access::read}, {"sum", &sum, Access::write},
          {"out", &out, Access::write},  {"stats", &stats, Access::write}};
}

void Norm::run_reference(const BufferTable& memory) const {
  const i64 hidden_size = x.column_count;
  const DropoutMask mask = dropout.make_mask(memory, seq_len);
  for (i64 row = 0; row < x.row_count; ++row) {
    const i64 offset = row * hidden_size;
    for (i64 c = 0; branch && c < hidden_size; ++c) {
      memory.get_pointer(sum)[offset + c] =
          memory.get_pointer(x)[offset + c] +
          memory.get_pointer(branch)[offset + c] * mask.get_scale(mask.get_row_seed(row), c);
    }
    const float* values = memory.get_pointer(branch ? sum : x) + offset;
    double mean = 0;
    double variance = 0;
    for (i64 c = 0; subtract_mean && c < hidden_size; ++c) mean += values[c] / static_cast<double>(hidden_size);
    for (i64 c = 0; c < hidden_size; ++c)
      variance += (values[c] - mean) * (values[c] - mean) / static_cast<double>(hidden_size);
    const double rstd = 1 / std::sqrt(variance + epsilon);
    for (i64 c = 0; c < hidden_size; ++c) {
      memory.get_pointer(out)[offset + c] =
          (values[c] - mean) * rstd * memory.get_pointer(weight)[c] + (bias ? memory.get_pointer(bias)[c] : 0);
    }
    memory.get_pointer(stats)[2 * row] = mean;
    memory.get_pointer(stats)[2 * row + 1] = rstd;
  }
}

Operands NormBackward::get_operands() {
  const Access sum_access = get_output_access(accumulate);
  return {{"d_out", &d_out, Access::read},
          {"d_residual", &d_residual, Access::read},
          {"sum", &sum, Access::read},
          {"stats", &stats, Access::read},
          {"weight", &weight, Access::read},
          {"state", &dropout.state, Access::read},
          {"d_sum", &d_sum, Access::write},
          {"d_branch", &d_branch, Access::write},
          {"d_weight", &d_weight, sum_access},
          {"d_bias", &d_bias, sum_access},
          {"d_branch_bias", &d_branch_bias, sum_access}};
}

void NormBackward::run_reference(const BufferTable& memory) const {
  const i64 hidden_size = sum.column_count;
  const DropoutMask mask = dropout.make_mask(memory, seq_len);
  std::vector<double> weight_sums(hidden_size);
  std::vector<double> bias_sums(hidden_size);
  std::vector<double> branch_sums(hidden_size);
  for (i64 row = 0; row < sum.row_count; ++row) {
    const i64 offset = row * hidden_size;
    const double mean = memory.get_pointer(stats)[2 * row];
    const double rstd = memory.get_pointer(stats)[2 * row + 1];
    const float* d_out_row = memory.get_pointer(d_out) + offset;
    const auto get_x_hat = [&](i64 c) { return (memory.get_pointer(sum)[offset + c] - mean) * rstd; };
    const auto get_d_x_hat = [&](i64 c) { return static_cast<double>(d_out_row[c]) * memory.get_pointer(weight)[c]; };

    double mean_d_x_hat = 0;
    double mean_d_x_hat_times_x_hat = 0;
    for (i64 c = 0; c < hidden_size; ++c) {
      if (subtract_mean) mean_d_x_hat += get_d_x_hat(c) / static_cast<double>(hidden_size);
      mean_d_x_hat_times_x_hat += get_d_x_hat(c) * get_x_hat(c) / static_cast<double>(hidden_size);
    }
    for (i64 c = 0; c < hidden_size; ++c) {
      double gradient = (get_d_x_hat(c) - mean_d_x_hat - get_x_hat(c) * mean_d_x_hat_times_x_hat) * rstd;
      if (d_residual) gradient += memory.get_pointer(d_residual)[offset + c];
      memory.get_pointer(d_sum)[offset + c] = gradient;
      gradient *= mask.get_scale(mask.get_row_seed(row), c);
      if (d_branch) memory.get_pointer(d_branch)[offset + c] = gradient;
      weight_sums[c] += d_out_row[c] * get_x_hat(c);
      bias_sums[c] += d_out_row[c];
      branch_sums[c] += gradient;
    }
  }
  store_sums(weight_sums, memory.get_pointer(d_weight), accumulate);
  store_sums(bias_sums, memory.get_pointer(d_bias), accumulate);
  store_sums(branch_sums, memory.get_pointer(d_branch_bias), accumulate);
}

}  // namespace kiln
