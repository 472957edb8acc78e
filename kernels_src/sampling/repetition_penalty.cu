// Repetition penalty, applied once for each distinct token t in sequences[slot][0..positions[slot]]:
//   logits[slot][t] = logits[slot][t] < 0 ? logits[slot][t] * penalty : logits[slot][t] / penalty
// logits is [ROW_COUNT, COLUMN_COUNT] and sequences is [ROW_COUNT, MAX_SEQ_LEN + 1]. One block processes one slot.
#include "abi/sampling.h"
#include "common/pdl.cuh"
#include "math/sampling.h"

using namespace kiln;

constexpr int kThreads = 512;  // tune: 256 512 1024

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ROW_COUNT, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) repetition_penalty(const RepetitionPenaltyArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 slot = blockIdx.x;
  const i32* sequence = args.sequences + slot * (MAX_SEQ_LEN + 1);
  float* logits = args.logits + slot * COLUMN_COUNT;
  float* penalized_logits = args.penalized_logits + slot * MAX_SEQ_LEN;
  const int last_position = args.positions[slot];
  for (int i = threadIdx.x; i <= last_position; i += kThreads)
    penalized_logits[i] = penalize_score(logits[sequence[i]], args.penalty);
  __syncthreads();  // all reads precede the writes, so the threads of a repeated token write the same value
  for (int i = threadIdx.x; i <= last_position; i += kThreads) logits[sequence[i]] = penalized_logits[i];
}
