// Delayed scaling: after the micro-steps of a training step, applies update_fp8_scale() from math/fp8.h to
// FORWARD_SCALE_COUNT e4m3 scales and GRADIENT_SCALE_COUNT e5m2 scales. Writes to `status` the number of tensors that
// saturated and the number that underflowed. Runs as a single block.
#include "abi/fp8.h"
#include "common/reduce.cuh"
#include "math/fp8.h"

using namespace kiln;

constexpr int kThreads = 256;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = 1, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) update_fp8_scales(const UpdateFp8ScalesArgs args) {
  pdl_wait_and_launch_dependents();
  FloatVector<2> counts;
  for (int i = threadIdx.x; i < FORWARD_SCALE_COUNT + GRADIENT_SCALE_COUNT; i += kThreads) {
    const Fp8ScaleStatus status =
        i < FORWARD_SCALE_COUNT ? update_fp8_scale(args.forward_scales[i], Fp8Format::e4m3)
                                : update_fp8_scale(args.gradient_scales[i - FORWARD_SCALE_COUNT], Fp8Format::e5m2);
    counts += FloatVector<2>{status.saturated_count, status.underflow_count};
  }
  counts = block_reduce<kThreads>(counts);
  if (threadIdx.x == 0) *args.status = {counts[0], counts[1]};
}
