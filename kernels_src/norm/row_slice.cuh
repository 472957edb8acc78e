// The partitioning of a row of COLUMN_COUNT elements among the threads of a block in the norm kernels. Each thread owns
// the same columns in every row, so its weights and its column sums stay in registers.
#pragma once

#include "common/dropout.cuh"
#include "common/fp8_tile.cuh"
#include "common/reduce.cuh"

namespace kiln {

constexpr int kVectorSize = get_vector_size(COLUMN_COUNT);
constexpr int kVectorsPerThread = ceil_div(COLUMN_COUNT / kVectorSize, 512);
constexpr int kThreads = round_up(ceil_div(COLUMN_COUNT / kVectorSize, kVectorsPerThread), 32);
constexpr int kElementsPerThread = kVectorSize * kVectorsPerThread;

using Tile = Fp8TileWriter<COLUMN_COUNT, kThreads>;

/// This thread's elements of one row. Columns >= COLUMN_COUNT load as zero and are never stored.
struct RowSlice {
  FloatVector<kVectorSize> vectors[kVectorsPerThread];

  float& operator[](int i) { return vectors[i / kVectorSize][i % kVectorSize]; }
  float operator[](int i) const { return vectors[i / kVectorSize][i % kVectorSize]; }

  static int get_column(int vector_index) { return (vector_index * kThreads + threadIdx.x) * kVectorSize; }
  static bool is_valid_vector(int vector_index) {
    return kThreads * kElementsPerThread == COLUMN_COUNT || get_column(vector_index) < COLUMN_COUNT;
  }

  template <class T>
  static RowSlice load_row(const T* matrix, i64 row = 0) {
    RowSlice slice;
#pragma unroll
    for (int p = 0; p < kVectorsPerThread; ++p) {
      if (is_valid_vector(p))
        slice.vectors[p] = load_elements<kVectorSize>(matrix + row * COLUMN_COUNT + get_column(p));
    }
    return slice;
  }

  template <class T>
  void store_row(T* matrix, i64 row) const {
#pragma unroll
    for (int p = 0; p < kVectorsPerThread; ++p) {
      if (is_valid_vector(p)) store_elements(matrix + row * COLUMN_COUNT + get_column(p), vectors[p]);
    }
  }

  template <class TileType>
  void write_to_tile(TileType& tile, int row) const {
#pragma unroll
    for (int p = 0; p < kVectorsPerThread; ++p) {
      if (is_valid_vector(p)) tile.write_vector(row, get_column(p), vectors[p]);
    }
  }

  void apply_dropout_mask(const DropoutMask& mask, i64 row) {
#pragma unroll
    for (int p = 0; p < kVectorsPerThread; ++p) vectors[p] = apply_dropout(vectors[p], mask, row, get_column(p));
  }
};

}  // namespace kiln
