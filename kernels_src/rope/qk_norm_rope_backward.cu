// Backward pass of qk_norm_rope_forward.cu, in place on the Q and K gradients. With y the forward output:
//   dx = inverse_rope((dy - y * mean(dy * y)) * inv_rms) if HAS_QK_NORM, otherwise inverse_rope(dy)
//
// Shapes (row-major): qkv (y) and d_qkv [ROW_COUNT, 3, NUM_HEADS, HEAD_DIM]; inv_rms [ROW_COUNT, 2, NUM_HEADS]. Row r
// has position r % SEQ_LEN.
// Constants: see QkNormRopeBackwardArgs.
#include "abi/rope.h"
#include "rope/qk_vector.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using HeadVector = QkVector<kThreads>;

extern "C" __device__ const LaunchConfig launch_config = HeadVector::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) qk_norm_rope_backward(const QkNormRopeBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  HeadVector gradient(args.d_qkv);
  if constexpr (HAS_QK_NORM) {
    HeadVector y(args.qkv);
    const float inv_rms = args.inv_rms[HeadVector::get_index()];
    const float mean_dot = gradient.compute_mean_dot(y);
    HeadVector::for_each([&](int i) { gradient[i] = (gradient[i] - y[i] * mean_dot) * inv_rms; });
  }
  gradient.apply_rope<RopeDirection::inverse>(HeadVector::get_row() % SEQ_LEN);
  gradient.store_to_gmem(args.d_qkv);
}
