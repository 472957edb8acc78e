// A grid for elementwise kernels on MATRIX_COUNT matrices of ELEMENT_COUNT elements, with PARTIAL_COUNT blocks each.
#pragma once

#include "abi/optimizer.h"
#include "common/reduce.cuh"
#include "math/muon.h"

namespace kiln {

constexpr int kVectorSize = get_vector_size<float>(ELEMENT_COUNT);

template <int kThreads>
struct BatchedElementwiseGrid {
  static constexpr LaunchConfig kLaunchConfig{
      .block_count = MATRIX_COUNT * PARTIAL_COUNT, .threads_per_block = kThreads, .use_pdl = true};

  static int get_matrix_index() { return blockIdx.x / PARTIAL_COUNT; }

  /// Calls visitor(offset) with the element offset of each of this thread's vectors.
  template <class Visitor>
  static void for_each_vector(Visitor visitor) {
    for (i64 offset = (blockIdx.x % PARTIAL_COUNT * kThreads + threadIdx.x) * kVectorSize; offset < ELEMENT_COUNT;
         offset += PARTIAL_COUNT * kThreads * kVectorSize) {
      visitor(i64{ELEMENT_COUNT} * get_matrix_index() + offset);
    }
  }
};

}  // namespace kiln
