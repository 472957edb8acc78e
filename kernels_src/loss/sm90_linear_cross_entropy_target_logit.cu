// Computes the logit of each row's target; the first kernel of sm90_linear_cross_entropy.cuh, which lists the shapes
// and constants. One warp per row:
//   target_logits[row] = dot(x[row], weight[targets[row]]), soft-capped if HAS_SOFT_CAP
//
// An ignored row (target < 0) gets +infinity, which makes all of its exp_logits 0.
#include "abi/loss.h"
#include "loss/sm90_linear_cross_entropy.cuh"

using namespace kiln;

constexpr int kWarps = 4;  // tune: 2 4 8

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(GEMM_M, kWarps), .threads_per_block = 32 * kWarps, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(32 * kWarps)
    sm90_linear_cross_entropy_target_logit(const __grid_constant__ Sm90LinearCrossEntropyArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 row = get_global_thread_index<32 * kWarps>() / 32;
  if (row >= GEMM_M) return;
  const i32 target = args.targets[row];
  const float target_logit =
      target < 0
          ? kInfinity
          : apply_soft_cap(args, warp_reduce<32>(compute_partial_logit<32>(args, row, target, threadIdx.x % 32)));
  if (threadIdx.x % 32 == 0) args.target_logits[row] = target_logit;
}
