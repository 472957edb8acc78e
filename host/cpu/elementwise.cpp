// Memory-bound CPU variants: cross-entropy loss, sum reduction and AdamW.
#include <numeric>

#include "cpu/simd.hpp"
#include "cpu/variants.hpp"
#include "math/adamw.h"

namespace kiln::cpu {

constexpr i64 kElementsPerBlock = 8192;

void run_simd(const LinearCrossEntropy& op, const BufferTable& memory) {
  const Tensor logits = op.get_logits();
  run_simd(op.make_logits_gemm(op.x, logits), memory);
  parallel_for(logits.row_count, [&](i64 r) {
    float* row = memory.get_pointer(logits) + r * logits.column_count;
    const i32 target = memory.get_pointer<i32>(op.targets)[r];
    float& loss = memory.get_pointer(op.losses)[r];
    if (target == kIgnoreIndex) {
      loss = 0;
      if (op.state) std::fill_n(row, logits.column_count, 0.0F);
      return;
    }
    const LogitSoftCap cap(op.cap);
    if (op.cap > 0) simd_for(op.vocab_size, [=](i64 c) { row[c] = cap(row[c]); });
    const float max_logit = simd_max(row, op.vocab_size);
    const auto compute_exp = [=](i64 c) { return exp_clamped(row[c] - max_logit); };
    const float sum_exp = simd_sum(op.vocab_size, compute_exp);
    loss = std::log(sum_exp) + (max_logit - row[target]);
    if (!op.state) return;

    const float scale = memory.get_pointer<StepState>(op.state)->inv_target_count;
    const auto compute_cap_derivative = [=, has_soft_cap = op.cap > 0](i64 c) {
      return has_soft_cap ? cap.compute_derivative(row[c]) : 1;
    };
    const float target_term = scale * compute_cap_derivative(target);
    simd_for(op.vocab_size, [=, softmax_scale = scale / sum_exp](i64 c) {
      row[c] = compute_exp(c) * softmax_scale * compute_cap_derivative(c);
    });
    row[target] -= target_term;
    std::fill(row + op.vocab_size, row + logits.column_count, 0.0F);
  });
  if (!op.state) return;
  run_simd(op.make_d_x_gemm(logits), memory);
  run_simd(op.make_d_lm_head_gemm(logits, op.x), memory);
}

void run_simd(const Sum& op, const BufferTable& memory) {
  std::vector<float> partial_sums(ceil_div(op.values.size(), kElementsPerBlock));
  parallel_for_blocks(op.values.size(), kElementsPerBlock, [&](i64 block, i64 begin, i64 end) {
    const float* x = memory.get_pointer(op.values) + begin;
    partial_sums[block] = op.sum_squares ? simd_sum(end - begin, [=](i64 i) { return x[i] * x[i]; })
                                         : simd_sum(end - begin, [=](i64 i) { return x[i]; });
  });
  const double total = std::accumulate(partial_sums.begin(), partial_sums.end(), 0.0);
  store_sums({&total, 1}, memory.get_pointer(op.total), op.accumulate);
}

void run_simd(const AdamW& op, const BufferTable& memory) {
  const float grad_norm_squared = *memory.get_pointer(op.grad_norm_squared);
  if (!AdamWRule::is_gradient_finite(grad_norm_squared)) return;
  const AdamWRule rule(*memory.get_pointer<StepState>(op.state), grad_norm_squared, op.use_weight_decay);
  parallel_for_blocks(op.weights.size(), kElementsPerBlock, [&](i64 /*block*/, i64 begin, i64 end) {
    float* weights = memory.get_pointer(op.weights) + begin;
    float* exp_avg = memory.get_pointer(op.exp_avg) + begin;
    float* exp_avg_sq = memory.get_pointer(op.exp_avg_sq) + begin;
    const float* gradients = memory.get_pointer(op.gradients) + begin;
    simd_for(end - begin, [=](i64 i) { rule.update_weight(weights[i], exp_avg[i], exp_avg_sq[i], gradients[i]); });
    if (op.compute_weights) std::copy_n(weights, end - begin, memory.get_pointer(op.compute_weights) + begin);
  });
}

}  // namespace kiln::cpu
