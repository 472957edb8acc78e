#pragma once

#include "ops/layers/gemm.hpp"

namespace kiln {

/// The target value that masks a position from the loss.
constexpr i32 kIgnoreIndex = -1;

/// The cross-entropy of each row of logits = x * lm_head^T. If `state` is present, also computes d_x and d_lm_head,
/// scaled by its inv_target_count. The logits are not an operand: each variant keeps them in the workspace in its own
/// format.
struct LinearCrossEntropy {
  static constexpr std::string_view name = "linear_cross_entropy";
  Tensor x;        // [token_count, hidden_size]
  Tensor lm_head;  // [vocab_size + padding, hidden_size]
  Tensor targets;
  Tensor state;
  Tensor losses;
  Tensor d_x, d_lm_head;
  i64 vocab_size = 0;
  float cap = 0;            // the soft cap on the logits; 0 disables it
  bool accumulate = false;  // add to d_lm_head instead of overwriting it

  /// The full fp32 logits matrix, at the start of the workspace.
  [[nodiscard]] Tensor get_logits() const {
    return {Tensor::kInWorkspace, 0, DType::f32, x.row_count, lm_head.row_count};
  }

  [[nodiscard]] Gemm make_logits_gemm(const Tensor& x_rows, const Tensor& out) const {
    return {.a = x_rows, .b = lm_head, .out = out, .b_transposed = true};
  }
  [[nodiscard]] Gemm make_d_x_gemm(const Tensor& d_logits) const { return {.a = d_logits, .b = lm_head, .out = d_x}; }
  [[nodiscard]] Gemm make_d_lm_head_gemm(const Tensor& d_logits, const Tensor& x_rows) const {
    return {.a = d_logits, .b = x_rows, .out = d_lm_head, .a_transposed = true, .accumulate = accumulate};
  }

  [[nodiscard]] double count_flops() const { return (state ? 3 : 1) * make_logits_gemm(x, get_logits()).count_flops(); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const LinearCrossEntropy&) const = default;
};

/// Subtracts the mean of the first get_mean_row_count() rows from every token's row of the LM head, then casts it to
/// the compute dtype. This shifts all logits of a position equally, so the loss and the gradients are unchanged. It
/// avoids rounding error in the nearly constant columns of pretrained GPT-2, which multiply activations in the hundreds
/// and would add 0.1 nats per token to the loss.
struct CenterLmHead {
  static constexpr std::string_view name = "center_lm_head";
  Tensor source, destination;  // [vocab_size + padding, hidden_size]
  i64 vocab_size = 0;

  [[nodiscard]] i64 get_mean_row_count() const { return vocab_size < 8 ? vocab_size : 8; }
  Operands get_operands() { return {{"source", &source, Access::read}, {"destination", &destination, Access::write}}; }
  void run_reference(const BufferTable& memory) const;
  bool operator==(const CenterLmHead&) const = default;
};

/// logits = cap * tanh(logits / cap)
struct SoftCap {
  static constexpr std::string_view name = "soft_cap";
  Tensor logits;
  float cap = 0;

  Operands get_operands() { return {{"logits", &logits, Access::update}}; }
  void run_reference(const BufferTable& memory) const;
  bool operator==(const SoftCap&) const = default;
};

}  // namespace kiln
