// Dropout on values in registers. Compiles to a no-op if HAS_DROPOUT is 0.
#pragma once

#include "common/vector_io.cuh"
#include "math/random.h"

namespace kiln {

/// Applies the mask to `values`, which are columns [first_column, first_column + N) of `row`.
template <int N>
inline FloatVector<N> apply_dropout(FloatVector<N> values, const DropoutMask& dropout_mask, i64 row, int first_column) {
  if constexpr (HAS_DROPOUT) {
    const u32 row_seed = dropout_mask.get_row_seed(row);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= dropout_mask.get_scale(row_seed, first_column + i);
  }
  return values;
}

}  // namespace kiln
