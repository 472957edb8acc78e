// Decode attention on CUDA cores. For each of BATCH_SIZE slots, writes the new key and value to the KV cache at
// positions[slot], then computes
//   out = softmax(scale * q k^T) v
// over the keys from bounds[slot].first_key (0 without bounds) through positions[slot].
// qkv is [BATCH_SIZE, 3, NUM_HEADS, HEAD_DIM], out is [BATCH_SIZE, NUM_HEADS, HEAD_DIM], and a slot holds MAX_SEQ_LEN
// positions. One block processes one head of one slot.
#include "abi/kv_cache.h"
#include "common/reduce.cuh"
#include "kv_cache/layout.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
constexpr int kWarps = kThreads / 32;
constexpr int kColumnsPerLane = minimum(kVectorSize, 2);

extern "C" __device__ const LaunchConfig launch_config{.block_count = static_cast<i64>(BATCH_SIZE) * NUM_HEADS,
                                                       .threads_per_block = kThreads};

inline float dot(const Element* query, const Element* key) {
  float sum = 0;
#pragma unroll 8
  for (int column = 0; column < HEAD_DIM; column += kVectorSize) {
    const auto q = load_elements<kVectorSize>(query + column);
    const auto k = load_elements<kVectorSize>(key + column);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sum += q[i] * k[i];
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) decode_attention_simt(const DecodeAttentionArgs args) {
  const i64 batch_head_index = blockIdx.x;
  const i64 slot = batch_head_index / NUM_HEADS;
  const int head = batch_head_index % NUM_HEADS;
  const i64 first_key = args.bounds != nullptr ? args.bounds[slot].first_key : 0;
  const i64 new_key_index = args.positions[slot] - first_key;
  Element* keys = get_kv_head_pointer(args.cache, slot, head) + first_key * HEAD_DIM;
  Element* values = get_kv_head_pointer(args.cache, slot, NUM_HEADS + head) + first_key * HEAD_DIM;
  float* scores = args.scores + batch_head_index * MAX_SEQ_LEN;

  for (int column = threadIdx.x * kVectorSize; column < HEAD_DIM; column += kThreads * kVectorSize) {
    copy_vector(keys + new_key_index * HEAD_DIM + column, get_qkv_pointer(args.qkv, slot, head) + column);
    copy_vector(values + new_key_index * HEAD_DIM + column, get_qkv_pointer(args.qkv, slot, NUM_HEADS + head) + column);
  }
  __syncthreads();  // the new key and value are visible to the block

  // Softmax: each thread processes every kThreads-th key.
  const Element* query = args.qkv + slot * 3 * kHiddenSize + static_cast<i64>(head) * HEAD_DIM;
  float row_max = -kInfinity;
  for (i64 key = threadIdx.x; key <= new_key_index; key += kThreads) {
    scores[key] = args.scale * dot(query, keys + key * HEAD_DIM);
    row_max = fmaxf(row_max, scores[key]);
  }
  row_max = block_reduce<kThreads>(FloatVector<1>{row_max}, MaxOp{})[0];
  float sum = 0;
  for (i64 key = threadIdx.x; key <= new_key_index; key += kThreads) sum += scores[key] = __expf(scores[key] - row_max);
  const float inverse_sum = 1 / block_reduce<kThreads>(FloatVector<1>{sum})[0];

  // P V: each warp processes every kWarps-th key, and its lanes process adjacent columns.
  for (int first_column = 0; first_column < HEAD_DIM; first_column += 32 * kColumnsPerLane) {
    __syncthreads();  // all scores are written, and the previous iteration's partial sums have been read
    const int column = first_column + threadIdx.x % 32 * kColumnsPerLane;
    FloatVector<kColumnsPerLane> out;
    if (column < HEAD_DIM) {
#pragma unroll 4
      for (i64 key = threadIdx.x / 32; key <= new_key_index; key += kWarps) {
        const auto value = load_elements<kColumnsPerLane>(values + key * HEAD_DIM + column);
#pragma unroll
        for (int i = 0; i < kColumnsPerLane; ++i) out[i] += scores[key] * inverse_sum * value[i];
      }
    }
    out = sum_across_warps<kWarps>(out);
    if (threadIdx.x < 32 && column < HEAD_DIM) store_elements(args.out + batch_head_index * HEAD_DIM + column, out);
  }
}
