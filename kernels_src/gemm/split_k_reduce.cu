// Split-K reduction for gemm_tf32x3.cu, in a fixed order and therefore deterministic:
//   out[i] = sum over s of partials[s, i]
//
// Shapes (fp32): partials [SPLIT_K, ELEMENT_COUNT]; out [ELEMENT_COUNT]. Each thread reduces 4 consecutive elements.
// Constants: see SplitKReduceArgs.
#include "abi/gemm.h"
#include "common/vector_io.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(ELEMENT_COUNT / 4, kThreads), .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) split_k_reduce(const SplitKReduceArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 offset = get_global_thread_index<kThreads>() * 4;
  if (offset >= ELEMENT_COUNT) return;
  FloatVector<4> sum;
#pragma unroll 4
  for (i64 split_index = 0; split_index < SPLIT_K; ++split_index)
    sum += load_elements<4>(args.partials + split_index * ELEMENT_COUNT + offset);
  store_elements(args.out + offset, sum);
}
