// d_position_embedding[t] = the sum of dropout(d_out[r]) over all rows r with r % SEQ_LEN == t
// d_out is [ROW_COUNT, COLUMN_COUNT]. With accumulate_positions, the sum is added to d_position_embedding. Dropout
// applies only if HAS_DROPOUT.
#include "abi/embedding.h"
#include "common/dropout.cuh"
#include "common/elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256
using Grid = ElementwiseGrid<SEQ_LEN, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) embedding_backward_positions(const EmbeddingBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  if (coord.is_out_of_bounds()) return;
  const DropoutMask mask(args.dropout, SEQ_LEN);
  float* const gradient = args.d_position_embedding + coord.get_offset(coord.row);
  FloatVector<kVectorSize> sum;
  if (args.accumulate_positions) sum = load_elements<kVectorSize>(gradient);
#pragma unroll 8
  for (i64 row = coord.row; row < ROW_COUNT; row += SEQ_LEN) {
    sum += apply_dropout(load_elements<kVectorSize>(args.d_out + coord.get_offset(row)), mask, row, coord.column);
  }
  store_elements(gradient, sum);
}
