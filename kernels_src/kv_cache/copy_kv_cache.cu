// Copies the first lengths[slot] positions of KV cache slot source_slots[slot] to each of BATCH_SIZE slots, which have
// the shape [2, NUM_HEADS, MAX_SEQ_LEN, HEAD_DIM]. One block copies the keys or the values of one head.
// Every source slot s has source_slots[s] == s, so no slot is both read and written.
#include "abi/kv_cache.h"
#include "kv_cache/layout.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512

extern "C" __device__ const LaunchConfig launch_config{.block_count = static_cast<i64>(BATCH_SIZE) * kKvHeadsPerSlot,
                                                       .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads, 1) copy_kv_cache(const CopyKvCacheArgs args) {
  const int slot = blockIdx.x / kKvHeadsPerSlot, kv_head = blockIdx.x % kKvHeadsPerSlot;
  const int source_slot = args.source_slots[slot];
  if (source_slot == slot) return;
  Element* destination = get_kv_head_pointer(args.cache, slot, kv_head);
  const Element* source = get_kv_head_pointer(args.cache, source_slot, kv_head);
  const i64 element_count = static_cast<i64>(args.lengths[slot]) * HEAD_DIM;
  for (i64 i = static_cast<i64>(threadIdx.x) * kVectorSize; i < element_count; i += i64{kThreads} * kVectorSize)
    copy_vector(destination + i, source + i);
}
