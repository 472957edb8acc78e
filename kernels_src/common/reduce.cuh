// Warp and block reductions with a fixed order. kiln uses no floating-point atomics, so runs are bitwise reproducible.
#pragma once

#include "common/vector_io.cuh"

namespace kiln {

struct SumOp {
  float operator()(float a, float b) const { return a + b; }
};

struct MaxOp {
  float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Butterfly all-reduce within each group of kLanes consecutive lanes. Every lane of a group receives the result.
template <int kLanes, class ReduceOp = SumOp>
inline float warp_reduce(float value, ReduceOp reduce_op = {}) {
#pragma unroll
  for (int lane_mask = kLanes / 2; lane_mask > 0; lane_mask /= 2) {
    value = reduce_op(value, __shfl_xor_sync(0xffffffffU, value, lane_mask));
  }
  return value;
}

/// All-reduces each of the N values across the block. Every thread receives the results.
template <int kThreads, int N, class ReduceOp = SumOp>
inline FloatVector<N> block_reduce(FloatVector<N> values, ReduceOp reduce_op = {}) {
  constexpr int kWarps = kThreads / 32;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = warp_reduce<32>(values[i], reduce_op);
  if constexpr (kWarps > 1) {
    __shared__ float warp_partials[kWarps][N];
    __syncthreads();  // a previous call has finished reading warp_partials
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < N; ++i) warp_partials[threadIdx.x / 32][i] = values[i];
    }
    __syncthreads();  // every warp has written its partial results
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = warp_partials[0][i];
#pragma unroll
      for (int warp = 1; warp < kWarps; ++warp) values[i] = reduce_op(values[i], warp_partials[warp][i]);
    }
  }
  return values;
}

/// Sums `values` across the warps of a block, separately for each lane. Only warp 0 receives the result.
template <int kWarps, int N>
inline FloatVector<N> sum_across_warps(FloatVector<N> values) {
  __shared__ float warp_partials[kWarps][N][32];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < N; ++i) warp_partials[threadIdx.x / 32][i][lane] = values[i];
  __syncthreads();  // every warp has written its partial results
  if (threadIdx.x < 32) {
    for (int warp = 1; warp < kWarps; ++warp) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += warp_partials[warp][i][lane];
    }
  }
  return values;
}

}  // namespace kiln
