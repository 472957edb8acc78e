// outputs[k][c] = the sum over p of partials[p][k][c], for partials [PARTIAL_COUNT, OUTPUT_COUNT, COLUMN_COUNT].
// With `accumulate`, the sum is added to outputs. This is the second stage of the reductions for which other kernels
// write one partial sum per block. The summation order is fixed, so the result is deterministic.
#include "abi/reduce.h"
#include "common/reduce.cuh"

using namespace kiln;

constexpr int kWarps = 32;  // tune: 8 16 32
constexpr int kColumnTiles = ceil_div(COLUMN_COUNT, 32);

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = OUTPUT_COUNT * kColumnTiles, .threads_per_block = 32 * kWarps, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(32 * kWarps) sum_partials(const SumPartialsArgs args) {
  pdl_wait_and_launch_dependents();
  const int output_index = blockIdx.x / kColumnTiles;
  const int column = blockIdx.x % kColumnTiles * 32 + threadIdx.x % 32;
  float* const output = output_index == 0 ? args.outputs[0] : output_index == 1 ? args.outputs[1] : args.outputs[2];
  if (output == nullptr) return;

  FloatVector<1> sum;
  if (column < COLUMN_COUNT) {
#pragma unroll 8
    for (i64 partial_index = threadIdx.x / 32; partial_index < PARTIAL_COUNT; partial_index += kWarps) {
      sum[0] += args.partials[(partial_index * OUTPUT_COUNT + output_index) * COLUMN_COUNT + column];
    }
  }
  sum = sum_across_warps<kWarps>(sum);
  if (threadIdx.x < 32 && column < COLUMN_COUNT) output[column] = sum[0] + (args.accumulate ? output[column] : 0);
}
