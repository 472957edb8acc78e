#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// The parameters of QK-norm and RoPE, which apply to each head's query and key before attention. Both are optional.
struct QkNormRopeParams {
  Tensor inv_rms;        // [token_count, 2 * num_heads]: 1 / root mean square; absent if QK-norm is disabled
  float rope_theta = 0;  // 0 disables RoPE

  explicit operator bool() const { return inv_rms || rope_theta > 0; }

  /// The ratio of the frequency of pair i + 1 to that of pair i: rope_theta^(-2 / head_dim).
  [[nodiscard]] double get_frequency_ratio(i64 head_dim) const;

  /// Converts `d_qkv` in place from the gradient of the output, `qkv`, to the gradient of the input.
  void run_backward(const BufferTable& memory, const Tensor& qkv, const Tensor& d_qkv, i64 num_heads,
                    i64 seq_len) const;
  bool operator==(const QkNormRopeParams&) const = default;
};

/// Applies QK-norm and then RoPE to the queries and keys in `qkv`.
struct QkNormRope {
  static constexpr std::string_view name = "qk_norm_rope";
  Tensor qkv;        // [token_count, 3 * num_heads * head_dim], updated in place
  Tensor positions;  // [token_count], optional; defaults to row % seq_len
  QkNormRopeParams params;
  i64 num_heads = 0;
  i64 seq_len = 0;
  float epsilon = 0;

  [[nodiscard]] i64 get_head_dim() const { return qkv.column_count / (3 * num_heads); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const QkNormRope&) const = default;
};

}  // namespace kiln
