// Cross-entropy of logits [ROW_COUNT, COLUMN_COUNT], whose first VOCAB_SIZE columns are tokens and the rest padding:
//   losses[r] = log(sum(exp(logits[r]))) - logits[r][targets[r]]      (0 if targets[r] is negative)
//   d_logits  = (softmax(logits) - one_hot(targets)) * inv_target_count     (only if state is present)
// If HAS_SOFT_CAP, the soft cap is applied to the logits first and its derivative to d_logits.
// One block processes one row and reads it twice; the second read hits the L2 cache.
#include "abi/loss.h"
#include "common/reduce.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kMaxThreads = 1024;    // tune: 256 512 1024
constexpr int kVectorsInFlight = 4;  // tune: 1 2 4 7
constexpr int kVectorSize = get_vector_size<float>(COLUMN_COUNT);
constexpr int kThreads =
    minimum<i64>(kMaxThreads, round_up(ceil_div(COLUMN_COUNT / kVectorSize, kVectorsInFlight), 32));
constexpr int kColumnsPerIteration = kThreads * kVectorsInFlight * kVectorSize;
constexpr int kIterations = ceil_div(COLUMN_COUNT, kColumnsPerIteration);
constexpr float kInitialMax = -1e30F;  // finite, so that a thread with only padding does not compute inf - inf

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ROW_COUNT, .threads_per_block = kThreads, .use_pdl = true};

inline int get_column(int iteration, int vector_index) {
  return iteration * kColumnsPerIteration + (vector_index * kThreads + threadIdx.x) * kVectorSize;
}

/// Loads this thread's logits for `iteration`. Padding columns are set to -infinity, which gives them probability 0.
inline void load_logits(const float* row, int iteration, const LogitSoftCap& cap,
                        FloatVector<kVectorSize> (&logits)[kVectorsInFlight]) {
#pragma unroll
  for (int p = 0; p < kVectorsInFlight; ++p)
    logits[p] = load_elements<kVectorSize>(row + minimum(get_column(iteration, p), COLUMN_COUNT - kVectorSize));
#pragma unroll
  for (int i = 0; HAS_SOFT_CAP && i < kVectorsInFlight * kVectorSize; ++i)
    logits[i / kVectorSize][i % kVectorSize] = cap(logits[i / kVectorSize][i % kVectorSize]);
#pragma unroll
  for (int p = 0; p < kVectorsInFlight; ++p) {
    if (get_column(iteration, p) + kVectorSize <= VOCAB_SIZE) continue;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      if (get_column(iteration, p) + i >= VOCAB_SIZE) logits[p][i] = -kInfinity;
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) cross_entropy(const CrossEntropyArgs args) {
  pdl_wait_and_launch_dependents();
  const float* const row = args.logits + static_cast<i64>(blockIdx.x) * COLUMN_COUNT;
  const i32 target = args.targets[blockIdx.x];
  const LogitSoftCap cap(args.cap);
  const float uncapped_logit = target >= 0 ? row[target] : 0;
  const float target_logit = HAS_SOFT_CAP ? cap(uncapped_logit) : uncapped_logit;
  FloatVector<kVectorSize> logits[kVectorsInFlight];

  // Online softmax: each thread keeps a running maximum and a sum of exponentials relative to it.
  float thread_max = kInitialMax;
  float sum = 0;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    load_logits(row, iteration, cap, logits);
    const float previous_max = thread_max;
#pragma unroll
    for (int i = 0; i < kVectorsInFlight * kVectorSize; ++i)
      thread_max = fmaxf(thread_max, logits[i / kVectorSize][i % kVectorSize]);
    sum *= fast_exp2((previous_max - thread_max) * kLog2E);
#pragma unroll
    for (int i = 0; i < kVectorsInFlight * kVectorSize; ++i)
      sum += fast_exp2((logits[i / kVectorSize][i % kVectorSize] - thread_max) * kLog2E);
  }
  const float row_max = block_reduce<kThreads>(FloatVector<1>{thread_max}, MaxOp{})[0];
  const float row_sum = block_reduce<kThreads>(FloatVector<1>{sum * fast_exp2((thread_max - row_max) * kLog2E)})[0];
  if (threadIdx.x == 0) args.losses[blockIdx.x] = target >= 0 ? logf(row_sum) + (row_max - target_logit) : 0;
  if (args.state == nullptr) return;

  const float scale = target >= 0 ? args.state->inv_target_count : 0;
  const float probability_scale = scale / row_sum;
  __syncthreads();  // all threads have read target_logit; d_logits may alias logits
  // Iterate in reverse, because the end of the row is the most likely to be cached.
  for (int iteration = kIterations - 1; iteration >= 0; --iteration) {
    load_logits(row, iteration, cap, logits);
#pragma unroll
    for (int p = 0; p < kVectorsInFlight; ++p) {
      const int column = get_column(iteration, p);
      FloatVector<kVectorSize> gradient;
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) {
        gradient[i] = fast_exp2((logits[p][i] - row_max) * kLog2E) * probability_scale;
        if (target - column == i) gradient[i] -= scale;
        if constexpr (HAS_SOFT_CAP) gradient[i] *= cap.compute_derivative(logits[p][i]);
      }
      if (column < COLUMN_COUNT)
        store_elements(args.d_logits + static_cast<i64>(blockIdx.x) * COLUMN_COUNT + column, gradient);
    }
  }
}
