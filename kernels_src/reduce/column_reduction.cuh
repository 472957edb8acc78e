// The first stage of a column reduction of a [ROW_COUNT, COLUMN_COUNT] matrix: writes partial sums
// [PARTIAL_COUNT, COLUMN_COUNT], which sum_partials.cu reduces. One block processes a tile of 32 column vectors and
// every PARTIAL_COUNT-th group of rows; each lane owns one column vector.
#pragma once

#include "common/reduce.cuh"

namespace kiln {

template <int kWarps, int kRowsInFlight>
struct ColumnReduction {
  static constexpr int kVectorSize = get_vector_size(COLUMN_COUNT);
  static constexpr int kColumnTiles = ceil_div(COLUMN_COUNT / kVectorSize, 32);
  static constexpr LaunchConfig kLaunchConfig{
      .block_count = kColumnTiles * PARTIAL_COUNT, .threads_per_block = 32 * kWarps, .use_pdl = true};

  /// Sums load_vector(offset) over the rows, and passes each loaded vector to store_vector(offset, values).
  /// All loads of a row group are issued before its stores, because a store that may alias would delay later loads.
  template <class LoadFunction, class StoreFunction>
  static void reduce_columns(float* partials, LoadFunction load_vector, StoreFunction store_vector) {
    const int partial_index = blockIdx.x / kColumnTiles;
    const int column = (blockIdx.x % kColumnTiles * 32 + threadIdx.x % 32) * kVectorSize;
    const i64 warp_first_row = (partial_index * kWarps + threadIdx.x / 32) * kRowsInFlight;
    FloatVector<kVectorSize> sums;
    for (i64 first_row = warp_first_row; first_row < ROW_COUNT && column < COLUMN_COUNT;
         first_row += PARTIAL_COUNT * kWarps * kRowsInFlight) {
      const auto is_valid_row = [&](int r) { return ROW_COUNT % kRowsInFlight == 0 || first_row + r < ROW_COUNT; };
      FloatVector<kVectorSize> values[kRowsInFlight];
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (is_valid_row(r)) values[r] = load_vector((first_row + r) * COLUMN_COUNT + column);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        sums += values[r];
        if (is_valid_row(r)) store_vector((first_row + r) * COLUMN_COUNT + column, values[r]);
      }
    }
    sums = sum_across_warps<kWarps>(sums);
    if (partials != nullptr && threadIdx.x < 32 && column < COLUMN_COUNT)
      store_elements(partials + static_cast<i64>(partial_index) * COLUMN_COUNT + column, sums);
  }
};

}  // namespace kiln
