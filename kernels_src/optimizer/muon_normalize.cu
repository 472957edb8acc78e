// direction /= its Frobenius norm + 1e-7, for each of MATRIX_COUNT matrices of ELEMENT_COUNT elements. The norm comes
// from the PARTIAL_COUNT partial sums of muon_momentum.cu, which runs just before, so direction is in the L2 cache.
#include "abi/optimizer.h"
#include "optimizer/batched_elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 512;  // tune: 256 512 1024
using Grid = BatchedElementwiseGrid<kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) muon_normalize(const MuonDirectionArgs args) {
  pdl_wait_and_launch_dependents();
  FloatVector<1> square_sum;
  for (int partial_index = threadIdx.x; partial_index < PARTIAL_COUNT; partial_index += kThreads)
    square_sum[0] += args.partials[Grid::get_matrix_index() * PARTIAL_COUNT + partial_index];
  const float inverse_norm = MuonRule::compute_inverse_norm(block_reduce<kThreads>(square_sum)[0]);
  Grid::for_each_vector([&](i64 offset) {
    auto values = load_elements<kVectorSize>(args.direction + offset);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) values[i] *= inverse_norm;
    store_elements(args.direction + offset, values);
  });
}
