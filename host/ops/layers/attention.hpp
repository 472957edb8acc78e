#pragma once

#include "ops/dropout.hpp"
#include "ops/layers/attention_bounds.hpp"
#include "ops/layers/qk_norm_rope.hpp"

namespace kiln {

/// Causal attention: out = dropout(softmax(scale * q k^T)) v, for each head of each sequence.
struct Attention {
  static constexpr std::string_view name = "attention";
  Tensor qkv;     // [batch_size * seq_len, 3 * num_heads * head_dim]
  Tensor out;     // [batch_size * seq_len, num_heads * head_dim]
  Tensor lse;     // [batch_size * num_heads, seq_len]: the log-sum-exp of each row of scores
  Tensor bounds;  // optional: one AttentionBounds per token
  i64 num_heads = 0;
  float scale = 0;
  Dropout dropout;

  [[nodiscard]] i64 get_seq_len() const { return lse.column_count; }
  [[nodiscard]] i64 get_batch_size() const { return lse.row_count / num_heads; }
  [[nodiscard]] i64 get_head_dim() const { return out.column_count / num_heads; }

  /// The element offset of position 0 of a head in `tensor`, which has the shape of qkv or of out.
  /// `batch_head_index` is sequence index * num_heads + head index.
  [[nodiscard]] i64 get_head_offset(const Tensor& tensor, i64 batch_head_index) const {
    return batch_head_index / num_heads * get_seq_len() * tensor.column_count +
           batch_head_index % num_heads * get_head_dim();
  }

  /// The position of the first key that `query` attends to.
  [[nodiscard]] i64 get_first_key(const BufferTable& memory, i64 batch_head_index, i64 query) const {
    return get_first_attended_key(memory, bounds, batch_head_index / num_heads * get_seq_len() + query);
  }

  [[nodiscard]] DropoutMask make_dropout_mask(const BufferTable& memory) const {
    return dropout.make_mask(memory, num_heads * get_seq_len());
  }
  [[nodiscard]] double count_flops() const { return 2.0 * static_cast<double>(out.size() * get_seq_len()); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const { make_test_attention_bounds(memory, bounds, get_seq_len()); }
  bool operator==(const Attention&) const = default;
};

/// Computes d_qkv from d_out, recomputing the attention probabilities from forward.lse.
struct AttentionBackward {
  static constexpr std::string_view name = "attention_backward";
  Attention forward;
  Tensor d_out, d_qkv;
  QkNormRopeParams qk_norm_rope;  // the forward QK-norm and RoPE; d_qkv is the gradient of their input
  Tensor d_bias;                  // optional: the column sums of d_qkv
  bool accumulate_bias = false;

  [[nodiscard]] double count_flops() const { return 2.5 * forward.count_flops(); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const { forward.make_test_indices(memory); }
  bool operator==(const AttentionBackward&) const = default;
};

}  // namespace kiln
