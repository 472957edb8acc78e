#include "runtime/batch_shape.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {

BatchShape BatchShape::resolve_for_model(const ModelConfig& config) const {
  constexpr i64 kMaxBatchTokens = i64{1} << 27;
  const BatchShape resolved_shape{batch_size, seq_len > 0 ? seq_len : config.max_seq_len,
                                  std::min(micro_batch_size, batch_size)};
  if (resolved_shape.seq_len > config.max_seq_len)
    throw_invalid_input("--seq is {}, but the model's n_positions allows at most {}", seq_len, config.max_seq_len);
  if (batch_size > kMaxBatchTokens / resolved_shape.seq_len) {
    throw_invalid_input("--batch is {}, but a batch is limited to {} tokens, or {} sequences of length {}", batch_size,
                        format_count(kMaxBatchTokens), kMaxBatchTokens / resolved_shape.seq_len,
                        resolved_shape.seq_len);
  }
  return resolved_shape;
}

}  // namespace kiln
