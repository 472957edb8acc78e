#pragma once

#include <span>

#include "ops/dropout.hpp"

namespace kiln {

/// out[r] = dropout(token_embedding[tokens[r]] + position_embedding[positions ? positions[r] : r % seq_len])
struct Embedding {
  static constexpr std::string_view name = "embedding";
  Tensor tokens;              // [token_count]
  Tensor positions;           // [token_count], optional
  Tensor token_embedding;     // [vocab_size, hidden_size]
  Tensor position_embedding;  // [seq_len, hidden_size], optional
  Tensor out;                 // [token_count, hidden_size]
  i64 seq_len = 0;
  Dropout dropout;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const Embedding&) const = default;
};

/// Scatter-adds dropout(d_out) into the gradients of the token and position embeddings.
struct EmbeddingBackward {
  static constexpr std::string_view name = "embedding_backward";
  Tensor tokens;
  Tensor sorted_token_indices;  // the output of argsort_tokens
  Tensor d_out;
  Tensor d_token_embedding;     // always accumulated into
  Tensor d_position_embedding;  // optional
  bool accumulate_positions = false;
  i64 seq_len = 0;
  Dropout dropout;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const EmbeddingBackward&) const = default;
};

/// Fills an i32 test input with values in [0, upper_bound). Element 0 is upper_bound - 1 and element 1 is 0.
void fill_random_indices(const BufferTable& memory, const Tensor& tensor, i64 upper_bound);

/// Writes to `sorted_token_indices` the row indices, stably sorted by token id. The backward pass uses them to sum each
/// token's gradient in a deterministic order, without atomics.
void argsort_tokens(std::span<const i32> tokens, std::span<i32> sorted_token_indices);

}  // namespace kiln
