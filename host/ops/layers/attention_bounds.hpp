#pragma once

#include "math/positions.h"
#include "ops/tensor.hpp"

namespace kiln {

constexpr i32 kNoSeparator = -1;

/// Computes the bounds of the sliding window and document masks: a query attends to at most the last `window_size`
/// positions, all in its own document. Each `document_separator` starts a document.
struct ComputeAttentionBounds {
  static constexpr std::string_view name = "attention_bounds";
  Tensor tokens;     // [batch_size, seq_len]
  Tensor positions;  // [batch_size], optional: compute only these positions; then only first_key is valid
  Tensor bounds;     // one AttentionBounds per computed position
  i64 window_size = 0;
  i32 document_separator = kNoSeparator;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const ComputeAttentionBounds&) const = default;
};

/// The position of the first key that the query at `row` of `bounds` attends to; 0 if `bounds` is absent.
inline i64 get_first_attended_key(const BufferTable& memory, const Tensor& bounds, i64 row) {
  return bounds ? memory.get_pointer<AttentionBounds>(bounds)[row].first_key : 0;
}

/// Fills the test input `bounds`, if present, for a sliding window and a few random documents per sequence.
void make_test_attention_bounds(const BufferTable& memory, const Tensor& bounds, i64 seq_len);

}  // namespace kiln
