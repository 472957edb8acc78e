#pragma once

#include "math/random.h"
#include "ops/tensor.hpp"

namespace kiln {

/// The parameters of dropout that is fused into an op. The default value disables dropout.
struct Dropout {
  float dropout_p = 0;
  u32 op_id = 0;
  Tensor state;  // a StepState

  explicit operator bool() const { return dropout_p > 0; }

  [[nodiscard]] DropoutParams get_params(const BufferTable& memory) const {
    return {memory.get_pointer<const StepState>(state), op_id, dropout_p};
  }

  [[nodiscard]] DropoutMask make_mask(const BufferTable& memory, i64 rows_per_sequence) const {
    return {get_params(memory), rows_per_sequence};
  }
  bool operator==(const Dropout&) const = default;
};

}  // namespace kiln
