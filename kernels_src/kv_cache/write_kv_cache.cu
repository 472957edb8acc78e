// Prefill: copies the keys and values of qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM] to positions [0, SEQ_LEN)
// of KV cache slot slots[sequence], which holds MAX_SEQ_LEN positions. One block processes one token.
#include "abi/kv_cache.h"
#include "kv_cache/layout.cuh"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256

extern "C" __device__ const LaunchConfig launch_config{.block_count = static_cast<i64>(BATCH_SIZE) * SEQ_LEN,
                                                       .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) write_kv_cache(const WriteKvCacheArgs args) {
  const i64 row = blockIdx.x;
  const int slot = args.slots[row / SEQ_LEN];
  if (slot < 0) return;
  for (int i = threadIdx.x * kVectorSize; i < kKvHeadsPerSlot * HEAD_DIM; i += kThreads * kVectorSize) {
    const int kv_head = i / HEAD_DIM, column = i % HEAD_DIM;
    copy_vector(get_kv_head_pointer(args.cache, slot, kv_head) + row % SEQ_LEN * HEAD_DIM + column,
                get_qkv_pointer(args.qkv, row, kv_head) + column);
  }
}
