// Centers the LM head [ROW_COUNT, COLUMN_COUNT] and casts it to Element:
//   destination[r] = source[r] - the mean of the first MEAN_ROW_COUNT rows of source      for r < VOCAB_SIZE
// The remaining rows are padding and are set to zero.
#include "abi/loss.h"
#include "common/elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 256;       // tune: 128 256 512
constexpr int kRowsPerThread = 16;  // tune: 8 16 32
using Grid = ElementwiseGrid<ceil_div(ROW_COUNT, kRowsPerThread), kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) center_lm_head(const CenterLmHeadArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  if (coord.is_out_of_bounds()) return;
  const float* __restrict__ const source = args.source;
  Element* __restrict__ const destination = args.destination;
  FloatVector<kVectorSize> sum;
#pragma unroll
  for (int row = 0; row < MEAN_ROW_COUNT; ++row) sum += load_elements<kVectorSize>(source + coord.get_offset(row));
#pragma unroll 4
  for (i64 row = coord.row * kRowsPerThread; row < minimum<i64>((coord.row + 1) * kRowsPerThread, ROW_COUNT); ++row) {
    auto values = load_elements<kVectorSize>(source + coord.get_offset(row));
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      values[i] = row < VOCAB_SIZE ? values[i] - sum[i] * (1.0F / MEAN_ROW_COUNT) : 0;
    store_elements(destination + coord.get_offset(row), values);
  }
}
