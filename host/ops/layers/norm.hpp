#pragma once

#include "ops/dropout.hpp"

namespace kiln {

/// Fused residual addition and LayerNorm or RMSNorm: sum = x + dropout(branch); out = norm(sum).
/// If `branch` is absent, `sum` is also absent and out = norm(x).
struct Norm {
  static constexpr std::string_view name = "norm";
  Tensor x;  // [token_count, hidden_size], as are branch, sum and out
  Tensor branch;
  Tensor weight, bias;  // [hidden_size]; bias is optional
  Tensor sum, out;
  Tensor stats;  // [token_count, 2]: mean, rstd (1 / standard deviation)
  float epsilon = 0;
  bool subtract_mean = true;  // false for RMSNorm, which uses a mean of 0
  i64 seq_len = 0;
  Dropout dropout;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const Norm&) const = default;
};

/// d_sum = d_residual + the gradient of the norm's input; d_branch = dropout(d_sum).
struct NormBackward {
  static constexpr std::string_view name = "norm_backward";
  Tensor d_out;
  Tensor d_residual;  // optional
  Tensor sum, stats, weight;
  Tensor d_sum;
  Tensor d_branch;  // present only with dropout; otherwise it equals d_sum
  Tensor d_weight;
  Tensor d_bias;            // optional
  Tensor d_branch_bias;     // optional: the column sums of d_branch
  bool accumulate = false;  // add to d_weight, d_bias and d_branch_bias
  bool subtract_mean = true;
  i64 seq_len = 0;
  Dropout dropout;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const NormBackward&) const = default;
};

}  // namespace kiln
