#pragma once

#include "model/config.hpp"

namespace kiln {

struct BatchShape {
  i64 batch_size = 16;
  i64 seq_len = 0;           // 0: the model's max_seq_len.
  i64 micro_batch_size = 0;  // 0: the largest that fits in memory.

  /// Returns this shape with `seq_len` resolved. Throws if `seq_len` or the tokens per batch exceed their limits.
  [[nodiscard]] BatchShape resolve_for_model(const ModelConfig& config) const;
};

}  // namespace kiln
