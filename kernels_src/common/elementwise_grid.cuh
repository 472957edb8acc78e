// Thread mapping for elementwise kernels: one thread per vector of kVectorSize elements of a [kGridRows, COLUMN_COUNT]
// matrix.
#pragma once

#include "common/vector_io.cuh"

namespace kiln {

constexpr int kVectorSize = get_vector_size(COLUMN_COUNT);

template <i64 kGridRows, int kThreads>
struct ElementwiseGrid {
  static constexpr LaunchConfig kLaunchConfig{
      .block_count = ceil_div(kGridRows * (COLUMN_COUNT / kVectorSize), kThreads),
      .threads_per_block = kThreads,
      .use_pdl = true};

  i64 row = get_global_thread_index<kThreads>() / (COLUMN_COUNT / kVectorSize);
  int column = get_global_thread_index<kThreads>() % (COLUMN_COUNT / kVectorSize) * kVectorSize;

  bool is_out_of_bounds() const { return row >= kGridRows; }

  /// Element offset of this thread's vector in row `row_index`.
  i64 get_offset(i64 row_index) const { return row_index * COLUMN_COUNT + column; }
};

}  // namespace kiln
