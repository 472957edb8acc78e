#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {

void run_simd(const Norm& op, const BufferTable& memory) {
  const i64 hidden_size = op.x.column_count;
  const DropoutMask mask = op.dropout.make_mask(memory, op.seq_len);
  const float* weight = memory.get_pointer(op.weight);
  const float* bias = memory.get_pointer(op.bias);
  parallel_for(op.x.row_count, [&](i64 row) {
    const float* x = memory.get_pointer(op.x) + row * hidden_size;
    if (op.branch) {
      float* sum = memory.get_pointer(op.sum) + row * hidden_size;
      std::copy_n(memory.get_pointer(op.branch) + row * hidden_size, hidden_size, sum);
      if (op.dropout) apply_dropout(sum, hidden_size, mask, row);
      simd_for(hidden_size, [=](i64 c) { sum[c] += x[c]; });
      x = sum;
    }
    const float inv_hidden_size = 1 / static_cast<float>(hidden_size);
    const float mean = op.subtract_mean ? inv_hidden_size * simd_sum(hidden_size, [=](i64 c) { return x[c]; }) : 0;
    const float variance =
        inv_hidden_size * simd_sum(hidden_size, [=](i64 c) { return (x[c] - mean) * (x[c] - mean); });
    const float rstd = 1 / std::sqrt(variance + op.epsilon);
    float* out = memory.get_pointer(op.out) + row * hidden_size;
    simd_for(hidden_size, [=](i64 c) { out[c] = (x[c] - mean) * rstd * weight[c]; });
    if (op.bias) simd_for(hidden_size, [=](i64 c) { out[c] += bias[c]; });
    memory.get_pointer(op.stats)[2 * row] = mean;
    memory.get_pointer(op.stats)[2 * row + 1] = rstd;
  });
}

void run_simd(const NormBackward& op, const BufferTable& memory) {
  const i64 row_count = op.sum.row_count;
  const i64 hidden_size = op.sum.column_count;
  const DropoutMask mask = op.dropout.make_mask(memory, op.seq_len);
  const float* weight = memory.get_pointer(op.weight);
  ColumnSums weight_sums(row_count, hidden_size);
  ColumnSums bias_sums(row_count, hidden_size);
  ColumnSums branch_sums(row_count, hidden_size);
  parallel_for_blocks(row_count, ColumnSums::kBlockRows, [&](i64 block, i64 begin, i64 end) {
    float* d_weight = weight_sums.get_block_sums(block);
    float* d_bias = bias_sums.get_block_sums(block);
    float* d_branch_bias = branch_sums.get_block_sums(block);
    for (i64 row = begin; row < end; ++row) {
      const float* sum = memory.get_pointer(op.sum) + row * hidden_size;
      const float* d_out = memory.get_pointer(op.d_out) + row * hidden_size;
      const float mean = memory.get_pointer(op.stats)[2 * row];
      const float rstd = memory.get_pointer(op.stats)[2 * row + 1];
      const auto compute_x_hat = [=](i64 c) { return (sum[c] - mean) * rstd; };
      const float inv_hidden_size = 1 / static_cast<float>(hidden_size);
      const float mean_d_x_hat =
          op.subtract_mean ? inv_hidden_size * simd_sum(hidden_size, [=](i64 c) { return d_out[c] * weight[c]; }) : 0;
      const float mean_d_x_hat_times_x_hat =
          inv_hidden_size * simd_sum(hidden_size, [=](i64 c) { return d_out[c] * weight[c] * compute_x_hat(c); });

      float* gradient = memory.get_pointer(op.d_sum) + row * hidden_size;
      simd_for(hidden_size, [=](i64 c) {
        gradient[c] = (d_out[c] * weight[c] - mean_d_x_hat - compute_x_hat(c) * mean_d_x_hat_times_x_hat) * rstd;
        d_weight[c] += d_out[c] * compute_x_hat(c);
        d_bias[c] += d_out[c];
      });
      if (op.d_residual) {
        const float* d_residual = memory.get_pointer(op.d_residual) + row * hidden_size;
        simd_for(hidden_size, [=](i64 c) { gradient[c] += d_residual[c]; });
      }
      if (op.d_branch) {
        gradient =
            std::copy_n(gradient, hidden_size, memory.get_pointer(op.d_branch) + row * hidden_size) - hidden_size;
        apply_dropout(gradient, hidden_size, mask, row);
      }
      simd_for(hidden_size, [=](i64 c) { d_branch_bias[c] += gradient[c]; });
    }
  });
  weight_sums.store_totals(memory.get_pointer(op.d_weight), op.accumulate);
  bias_sums.store_totals(memory.get_pointer(op.d_bias), op.accumulate);
  branch_sums.store_totals(memory.get_pointer(op.d_branch_bias), op.accumulate);
}

}  // namespace kiln::cpu
