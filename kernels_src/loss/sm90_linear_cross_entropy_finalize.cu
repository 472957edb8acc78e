// Computes the loss from the partial sums; the third kernel of sm90_linear_cross_entropy.cuh, which lists the shapes
// and constants. One block per row:
//   s = sum of partial_sums,   loss = log(1 + s)
// If COMPUTE_GRADIENT:
//   row_scale = inv_target_count / (1 + s),   exp_logits[target] = -s,   scaled_x = row_scale * x
//
// If s > kMaxExpSum, exp_logits may have overflowed, and a slow path recomputes the row relative to its maximum logit.
// This requires a loss above 55, which is rare unless the model has diverged.
#include "abi/loss.h"
#include "gemm/tile_scheduler.cuh"
#include "loss/sm90_linear_cross_entropy.cuh"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256
constexpr float kMaxExpSum = 0x1p80F;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = GEMM_M, .threads_per_block = kThreads, .use_pdl = true};

inline float block_reduce_sum(float exp_logit) { return block_reduce<kThreads>(FloatVector<1>{exp_logit})[0]; }

inline float compute_max_logit(const Sm90LinearCrossEntropyArgs& args, i64 row) {
  float max_logit = -kInfinity;
  for (int token = threadIdx.x; token < VOCAB_SIZE; token += kThreads) {
    max_logit = fmaxf(max_logit, apply_soft_cap(args, compute_partial_logit<1>(args, row, token, 0)));
  }
  return block_reduce<kThreads>(FloatVector<1>{max_logit}, MaxOp{})[0];
}

/// Slow path: recomputes the row's non-target entries as exp(logit - max_logit) and returns their sum.
inline float recompute_exp_logits(const Sm90LinearCrossEntropyArgs& args, i64 row, i32 target, float max_logit) {
  float sum = 0;
  for (int token = threadIdx.x; token < VOCAB_SIZE; token += kThreads) {
    if (token == target) continue;
    const float logit = apply_soft_cap(args, compute_partial_logit<1>(args, row, token, 0));
    const float exp_logit = __expf(logit - max_logit);
    if constexpr (COMPUTE_GRADIENT)
      store_elements(args.exp_logits + row * GEMM_N + token,
                     FloatVector<1>{exp_logit * compute_soft_cap_derivative(args, logit)});
    sum += exp_logit;
  }
  return block_reduce_sum(sum);
}

extern "C" __global__ void __launch_bounds__(kThreads, 4)
    sm90_linear_cross_entropy_finalize(const __grid_constant__ Sm90LinearCrossEntropyArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 row = blockIdx.x;
  const i32 target = args.targets[row];
  // Reduce the partial sums and compute the loss.
  float non_target_sum = 0;
  for (int tile = threadIdx.x; tile < kTileCountN; tile += kThreads)
    non_target_sum += args.partial_sums[row * kTileCountN + tile];
  non_target_sum = block_reduce_sum(non_target_sum);
  float loss = log1pf(non_target_sum);
  float denominator = 1 + non_target_sum;
  if (non_target_sum > kMaxExpSum) {
    const float max_logit = compute_max_logit(args, row);
    // The target's term is below the rounding error of the sum.
    denominator = non_target_sum = recompute_exp_logits(args, row, target, max_logit);
    loss = logf(denominator) + (max_logit - args.target_logits[row]);
  }
  if (threadIdx.x == 0) args.losses[row] = loss;
  // Prepare the operands of the gradient GEMMs. Ignored rows (target < 0) get a row_scale of 0.
  if constexpr (COMPUTE_GRADIENT) {
    const float row_scale = target < 0 ? 0 : args.state->inv_target_count / denominator;
    if (threadIdx.x == 0) args.row_scales[row] = row_scale;
    if (threadIdx.x == 0 && target >= 0) {
      store_elements(args.exp_logits + row * GEMM_N + target,
                     FloatVector<1>{-non_target_sum * compute_soft_cap_derivative(args, args.target_logits[row])});
    }
    for (int k = 8 * threadIdx.x; k < GEMM_K; k += 8 * kThreads) {
      scale_vector(args.scaled_x + row * GEMM_K + k, args.x + row * GEMM_K + k, row_scale);
    }
  }
}
