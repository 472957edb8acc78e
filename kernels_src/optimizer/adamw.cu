// Fused gradient clipping, AdamW update (see math/adamw.h) and cast to compute_weights, over ELEMENT_COUNT parameters.
// With g the clipped gradient:
//   exp_avg = beta1 * exp_avg + (1 - beta1) * g;  exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g^2
//   weights = weights * (1 - learning_rate * weight_decay) - learning_rate * m / (sqrt(v) + epsilon)
// where m and v are the bias-corrected exp_avg and exp_avg_sq. Weight decay applies only if use_weight_decay.
// The update is skipped if grad_norm_squared is not finite.
#include "abi/optimizer.h"
#include "common/vector_io.cuh"
#include "math/adamw.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512 1024
constexpr int kVectorSize = get_vector_size<float>(ELEMENT_COUNT);

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(ELEMENT_COUNT / kVectorSize, kThreads), .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) adamw(const AdamWArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 offset = get_global_thread_index<kThreads>() * kVectorSize;
  if (offset >= ELEMENT_COUNT) return;
  const auto gradients = load_elements<kVectorSize>(args.gradients + offset);
  auto weights = load_elements<kVectorSize>(args.weights + offset);
  auto exp_avg = load_elements<kVectorSize>(args.exp_avg + offset);
  auto exp_avg_sq = load_elements<kVectorSize>(args.exp_avg_sq + offset);

  if (AdamWRule::is_gradient_finite(*args.grad_norm_squared)) {
    const AdamWRule rule(*args.state, *args.grad_norm_squared, args.use_weight_decay);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) rule.update_weight(weights[i], exp_avg[i], exp_avg_sq[i], gradients[i]);
  }

  store_elements(args.weights + offset, weights);
  store_elements(args.exp_avg + offset, exp_avg);
  store_elements(args.exp_avg_sq + offset, exp_avg_sq);
  if (args.compute_weights != nullptr) store_elements(args.compute_weights + offset, weights);
}
