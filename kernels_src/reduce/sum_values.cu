// Writes PARTIAL_COUNT partial sums of `element_count` fp32 values, or of their squares if sum_squares. This is the
// first stage of the loss sum and of the gradient norm; sum_partials.cu is the second.
#include "abi/reduce.h"
#include "common/reduce.cuh"

using namespace kiln;

constexpr int kThreads = 512;  // tune: 256 512 1024

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = PARTIAL_COUNT, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) sum_values(const SumValuesArgs args) {
  pdl_wait_and_launch_dependents();
  const auto compute_term = [&](float value) { return args.sum_squares ? value * value : value; };
  const i64 thread_index = get_global_thread_index<kThreads>();
  FloatVector<1> sum;
#pragma unroll 4
  for (i64 vector_index = thread_index; vector_index < args.element_count / 4;
       vector_index += PARTIAL_COUNT * kThreads) {
    const auto values = load_elements<4>(args.values + 4 * vector_index);
    sum[0] += (compute_term(values[0]) + compute_term(values[1])) + (compute_term(values[2]) + compute_term(values[3]));
  }
  if (thread_index < args.element_count % 4) sum[0] += compute_term(args.values[args.element_count - 1 - thread_index]);
  sum = block_reduce<kThreads>(sum);
  if (threadIdx.x == 0) args.partials[blockIdx.x] = sum[0];
}
