// Folds the column statistics of int8 weights into the GEMM's input x [ROW_COUNT, COLUMN_COUNT]:
//   out[r][c] = x[r][c] * stddev[c];  row_offsets[r] = dot(x[r], mean)
// One block processes one row.
#include "abi/int8.h"
#include "common/pdl.cuh"
#include "common/prefetch.cuh"
#include "common/reduce.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ROW_COUNT, .threads_per_block = kThreads, .use_pdl = true, .prefer_max_smem = true};

extern "C" __global__ void __launch_bounds__(kThreads) scale_inputs(const ScaleInputsArgs args) {
  launch_dependent_grids();
  if (threadIdx.x == 0) prefetch_l2(args.column_stats, COLUMN_COUNT);
  wait_on_dependent_grids();
  const i64 row = blockIdx.x;
  float row_offset = 0;
#pragma unroll 4
  for (int c = threadIdx.x; c < COLUMN_COUNT; c += kThreads) {
    const float x = load_elements<1>(args.x + row * COLUMN_COUNT + c)[0];
    const ColumnStats stats = args.column_stats[c];
    store_elements(args.out + row * COLUMN_COUNT + c, FloatVector<1>{x * stats.stddev});
    row_offset += x * stats.mean;
  }
  row_offset = block_reduce<kThreads>(FloatVector<1>{row_offset})[0];
  if (threadIdx.x == 0) args.row_offsets[row] = row_offset;
}
