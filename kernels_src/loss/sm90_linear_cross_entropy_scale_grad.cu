// Scales the input gradient in place; the last kernel of sm90_linear_cross_entropy.cuh:
//   d_x[row, :] *= row_scales[row]
//
// Shapes (row-major): d_x [GEMM_M, GEMM_K] in bf16; row_scales [GEMM_M] in fp32. Each thread scales 8 elements.
#include "abi/loss.h"
#include "loss/sm90_linear_cross_entropy.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
constexpr i64 kVectorCount = i64{GEMM_M} * GEMM_K / 8;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(kVectorCount, kThreads), .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads)
    sm90_linear_cross_entropy_scale_grad(const __grid_constant__ Sm90LinearCrossEntropyArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 vector_index = get_global_thread_index<kThreads>();
  if (vector_index < kVectorCount)
    scale_vector(args.d_x + 8 * vector_index, args.d_x + 8 * vector_index,
                 args.row_scales[vector_index / (GEMM_K / 8)]);
}
