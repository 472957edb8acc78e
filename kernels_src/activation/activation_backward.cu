// Activation backward pass, in place, fused with the column sums that form the bias gradient:
//   gradient *= derivative
//
// Shapes (row-major): gradient and derivative [ROW_COUNT, COLUMN_COUNT]; partial column sums of the updated gradient
// [PARTIAL_COUNT, COLUMN_COUNT], which reduce/sum_partials.cu reduces.
// Constants: see ActivationBackwardArgs.
#include "abi/activation.h"
#include "reduce/column_reduction.cuh"

using namespace kiln;

constexpr int kWarps = 8;         // tune: 4 8 16
constexpr int kRowsInFlight = 2;  // tune: 1 2 4
using Reduction = ColumnReduction<kWarps, kRowsInFlight>;

extern "C" __device__ const LaunchConfig launch_config = Reduction::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(32 * kWarps) activation_backward(const ActivationBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const auto compute_gradient = [&](i64 offset) {
    const auto derivative = load_elements<Reduction::kVectorSize>(args.derivative + offset);
    auto gradient = load_elements<Reduction::kVectorSize>(args.gradient + offset);
#pragma unroll
    for (int i = 0; i < Reduction::kVectorSize; ++i) gradient[i] *= derivative[i];
    return gradient;
  };
  Reduction::reduce_columns(args.partials, compute_gradient,
                            [&](i64 offset, const auto& values) { store_elements(args.gradient + offset, values); });
}
