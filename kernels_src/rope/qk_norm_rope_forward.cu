// QK-norm and RoPE, in place on each query and key vector x of a packed qkv tensor:
//   inv_rms = rsqrt(mean(x^2) + epsilon),   x = rope(x * inv_rms) if HAS_QK_NORM, otherwise rope(x)
//
// Shapes (row-major): qkv [ROW_COUNT, 3, NUM_HEADS, HEAD_DIM]; inv_rms [ROW_COUNT, 2, NUM_HEADS], saved for the
// backward pass. Row r has position positions[r], or r % SEQ_LEN if `positions` is null.
// Constants: see QkNormRopeArgs.
#include "abi/rope.h"
#include "rope/qk_vector.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using HeadVector = QkVector<kThreads>;

extern "C" __device__ const LaunchConfig launch_config = HeadVector::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) qk_norm_rope_forward(const QkNormRopeArgs args) {
  pdl_wait_and_launch_dependents();
  HeadVector x(args.qkv);
  if constexpr (HAS_QK_NORM) {
    const float inv_rms = rsqrtf(x.compute_mean_dot(x) + args.epsilon);
    HeadVector::for_each([&](int i) { x[i] *= inv_rms; });
    if (HeadVector::is_in_bounds() && HeadVector::get_first_pair(0) == 0)
      args.inv_rms[HeadVector::get_index()] = inv_rms;
  }
  x.apply_rope<RopeDirection::forward>(args.positions != nullptr ? args.positions[HeadVector::get_row()]
                                                                 : HeadVector::get_row() % SEQ_LEN);
  x.store_to_gmem(args.qkv);
}
