// Muon's weight update, on MATRIX_COUNT matrices of ELEMENT_COUNT elements with PARTIAL_COUNT blocks each:
//   weights = weights * (1 - muon_learning_rate * weight_decay) - muon_learning_rate * lr_scale * direction
// `direction` is already orthogonalized. Also casts the result to compute_weights, if present.
#include "abi/optimizer.h"
#include "optimizer/batched_elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 512;  // tune: 256 512 1024
using Grid = BatchedElementwiseGrid<kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) muon_step(const MuonStepArgs args) {
  pdl_wait_and_launch_dependents();
  const MuonRule rule(*args.state, *args.grad_norm_squared);
  Grid::for_each_vector([&](i64 offset) {
    const auto direction = load_elements<kVectorSize>(args.direction + offset);
    auto weights = load_elements<kVectorSize>(args.weights + offset);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i)
      weights[i] = rule.compute_updated_weight(weights[i], args.lr_scale * direction[i]);
    store_elements(args.weights + offset, weights);
    if (args.compute_weights != nullptr) store_elements(args.compute_weights + offset, weights);
  });
}
