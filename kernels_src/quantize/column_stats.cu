// column_stats[c] = the mean and standard deviation of column c of weights [ROW_COUNT, COLUMN_COUNT]; a stddev of 0
// is stored as 1. One block processes 32 columns, and its warps split the rows.
#include "abi/int8.h"
#include "common/reduce.cuh"

using namespace kiln;

constexpr int kWarps = 32;

extern "C" __device__ const LaunchConfig launch_config{.block_count = ceil_div(COLUMN_COUNT, 32),
                                                       .threads_per_block = 32 * kWarps};

extern "C" __global__ void __launch_bounds__(32 * kWarps) column_stats(const ColumnStatsArgs args) {
  const int column = minimum<int>(blockIdx.x * 32 + threadIdx.x % 32, COLUMN_COUNT - 1);
  // Subtract row 0 to avoid cancellation: a column's standard deviation can be 1/1000 of its mean.
  const float shift = args.weights[column];
  FloatVector<2> sums;
#pragma unroll 8
  for (i64 row = threadIdx.x / 32; row < ROW_COUNT; row += kWarps) {
    const float value = args.weights[row * COLUMN_COUNT + column] - shift;
    sums += {value, value * value};
  }
  sums = sum_across_warps<kWarps>(sums);
  if (threadIdx.x >= 32 || blockIdx.x * 32 + threadIdx.x >= COLUMN_COUNT) return;
  const float mean = sums[0] / ROW_COUNT, variance = sums[1] / ROW_COUNT - mean * mean;
  args.column_stats[column] = {shift + mean, variance > 0 ? sqrtf(variance) : 1};
}
