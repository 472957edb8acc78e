// Muon's Nesterov momentum, on MATRIX_COUNT matrices of ELEMENT_COUNT elements. With g the clipped gradient:
//   momentum = beta * momentum + (1 - beta) * g;  direction = beta * momentum + (1 - beta) * g
// Each of a matrix's PARTIAL_COUNT blocks also writes its sum of direction^2 to `partials`, for muon_normalize.cu.
#include "abi/optimizer.h"
#include "optimizer/batched_elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 512;  // tune: 256 512 1024
using Grid = BatchedElementwiseGrid<kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) muon_momentum(const MuonDirectionArgs args) {
  pdl_wait_and_launch_dependents();
  const MuonRule rule(*args.state, *args.grad_norm_squared);
  FloatVector<1> square_sum;
  Grid::for_each_vector([&](i64 offset) {
    auto values = load_elements<kVectorSize>(args.gradients + offset);
    auto momentum = load_elements<kVectorSize>(args.momentum + offset);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      values[i] = rule.compute_direction(momentum[i], values[i]);
      square_sum[0] += values[i] * values[i];
    }
    store_elements(args.momentum + offset, momentum);
    store_elements(args.direction + offset, values);
  });
  square_sum = block_reduce<kThreads>(square_sum);
  if (threadIdx.x == 0) args.partials[blockIdx.x] = square_sum[0];
}
