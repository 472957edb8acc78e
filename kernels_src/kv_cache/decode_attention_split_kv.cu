// Split-KV decode attention (flash-decoding), with the same result, shapes and constants as decode_attention_simt.cu:
//   out = softmax(scale * q k^T) v      after appending the new key and value to the KV cache
// The keys of one head are distributed over the CLUSTER_SIZE blocks of a cluster. A group of kLanesPerGroup lanes
// processes one key at a time and keeps its own online softmax; the partial results are combined at the end.
//
// `positions` and the cached keys and values were written by earlier decode steps, which completed before the first
// kernel of this step launched its dependents. They are therefore loaded before the PDL wait, while the kernels that
// produce the query are still running.
#include "abi/kv_cache.h"
#include "common/cluster.cuh"
#include "common/pdl.cuh"
#include "common/prefetch.cuh"
#include "common/reduce.cuh"
#include "kv_cache/layout.cuh"

using namespace kiln;

constexpr int kSplitKvThreads = 128;      // tune: 64 128 256
constexpr int kSingleBlockThreads = 256;  // tune: 128 256 512

constexpr int kThreads = CLUSTER_SIZE > 1 ? kSplitKvThreads : kSingleBlockThreads;
constexpr int kWarps = kThreads / 32;
constexpr int kVectorsPerHead = HEAD_DIM / kVectorSize;
constexpr int kLanesPerGroup = kVectorsPerHead > 16 ? 32 : kVectorsPerHead > 8 ? 16 : kVectorsPerHead > 4 ? 8 : 4;
constexpr int kLaneGroups = kThreads / kLanesPerGroup;
// Keys that each lane group loads per chunk. Their loads are in flight together.
constexpr int kKeysPerGroup = CLUSTER_SIZE > 1 && (CLUSTER_SIZE * kLaneGroups * 4) < MAX_SEQ_LEN ? 8 : 4;
constexpr int kKeysPerChunk = kLaneGroups * kKeysPerGroup;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = static_cast<i64>(BATCH_SIZE) * NUM_HEADS * CLUSTER_SIZE,
    .threads_per_block = kThreads,
    .use_pdl = true,
    .prefer_max_smem = true};

using Vector128 = uint4;

inline int get_lane_group_index() { return threadIdx.x / kLanesPerGroup; }
inline int get_lane_column() { return threadIdx.x % kLanesPerGroup * kVectorSize; }
inline bool has_column() { return kVectorsPerHead == kLanesPerGroup || get_lane_column() < HEAD_DIM; }

/// Loads this lane's columns of `head_vector`. Returns zeros if `predicate` is false or the lane has no columns.
inline Vector128 load_lane_vector(const Element* head_vector, bool predicate = true) {
  Vector128 vector{};
  if (predicate && has_column()) vector = *reinterpret_cast<const Vector128*>(head_vector + get_lane_column());
  return vector;
}

inline FloatVector<kVectorSize> to_floats(const Vector128& vector) {
  return load_elements<kVectorSize>(reinterpret_cast<const Element*>(&vector));
}

inline float dot(const FloatVector<kVectorSize>& query, const Vector128& key) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) sum += query[i] * to_floats(key)[i];
  return warp_reduce<kLanesPerGroup>(sum);
}

/// The online softmax state, in base 2, over a subset of the keys. `out` is not yet divided by `row_sum`.
struct PartialSoftmax {
  float row_max;
  float row_sum = 0;
  FloatVector<kVectorSize> out;

  void rescale_to_max(float new_max) {
    const float rescale_factor = fast_exp2(row_max - new_max);
    row_max = new_max;
    row_sum *= rescale_factor;
#pragma unroll
    for (float& value : out.values) value *= rescale_factor;
  }

  void accumulate(float score, const Vector128& value) {
    const float weight = fast_exp2(score - row_max);
    row_sum += weight;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) out[i] += weight * to_floats(value)[i];
  }

  void reduce_lane_groups() {
    const auto reduce_across_groups = [](float value, auto combine) {
#pragma unroll
      for (int distance = kLanesPerGroup; distance < 32; distance *= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffU, value, distance));
      return value;
    };
    rescale_to_max(reduce_across_groups(row_max, MaxOp{}));
    row_sum = reduce_across_groups(row_sum, SumOp{});
#pragma unroll
    for (float& value : out.values) value = reduce_across_groups(value, SumOp{});
  }
};

/// One lane group's keys and values among the kKeysPerChunk positions from `begin`. Positions >= `end` are masked.
struct KvChunk {
  Vector128 keys[kKeysPerGroup], values[kKeysPerGroup];

  __forceinline__ void load_chunk(const Element* cached_keys, const Element* cached_values, int begin, int end) {
#pragma unroll
    for (int i = 0; i < kKeysPerGroup; ++i) {
      const int position = begin + i * kLaneGroups + get_lane_group_index();
      keys[i] = load_lane_vector(cached_keys + position * HEAD_DIM, position < end);
      values[i] = load_lane_vector(cached_values + position * HEAD_DIM, position < end);
    }
  }

  __forceinline__ void accumulate_into(PartialSoftmax& partial, const FloatVector<kVectorSize>& query, int begin,
                                       int end) const {
    float scores[kKeysPerGroup];
    float new_max = partial.row_max;
#pragma unroll
    for (int i = 0; i < kKeysPerGroup; ++i) {
      const float score = dot(query, keys[i]);
      scores[i] = begin + i * kLaneGroups + get_lane_group_index() < end ? score : -kInfinity;
      new_max = fmaxf(new_max, scores[i]);
    }
    partial.rescale_to_max(new_max);
#pragma unroll
    for (int i = 0; i < kKeysPerGroup; ++i) partial.accumulate(scores[i], values[i]);
  }
};

/// Sends each warp's partial result to block 0 of the cluster, which combines them and writes `out`.
inline void combine_partials(PartialSoftmax& partial, DsmemBarrier& dsmem_barrier, Element* out) {
  constexpr int kPartialCount = CLUSTER_SIZE * kWarps;
  __shared__ __align__(16) float partial_outputs[kPartialCount][HEAD_DIM];
  __shared__ AlignedArray<float, 2> partial_stats[kPartialCount];
  partial.reduce_lane_groups();
  const int warp_in_cluster = get_block_rank_in_cluster() * kWarps + threadIdx.x / 32;
  if (threadIdx.x % 32 < kVectorsPerHead)
    dsmem_barrier.store_remote(0, &partial_outputs[warp_in_cluster][get_lane_column()], partial.out);
  if (threadIdx.x % 32 == 0)
    dsmem_barrier.store_remote(0, partial_stats[warp_in_cluster].elements,
                               FloatVector<2>{partial.row_max, partial.row_sum});
  if (get_block_rank_in_cluster() != 0) return;
  dsmem_barrier.wait_for_bytes(sizeof partial_outputs + sizeof partial_stats, 0);

#pragma unroll
  for (int first_column = 0; first_column < HEAD_DIM; first_column += kThreads) {
    const int column = first_column + threadIdx.x;
    if (column >= HEAD_DIM) return;
    float row_max = -kInfinity, row_sum = 0, sum = 0;
#pragma unroll
    for (const auto& stats : partial_stats) row_max = fmaxf(row_max, stats.elements[0]);
#pragma unroll
    for (int partial_index = 0; partial_index < kPartialCount; ++partial_index) {
      const float rescale_factor = fast_exp2(partial_stats[partial_index].elements[0] - row_max);
      row_sum += rescale_factor * partial_stats[partial_index].elements[1];
      sum += rescale_factor * partial_outputs[partial_index][column];
    }
    store_elements(out + column, FloatVector<1>{__fdividef(sum, row_sum)});
  }
}

extern "C" __global__ void KILN_CLUSTER_DIMS __launch_bounds__(kThreads)
    decode_attention_split_kv(const SplitKvAttentionArgs args) {
  launch_dependent_grids();
  __shared__ DsmemBarrier dsmem_barrier[1];
  DsmemBarrier::init_barriers(dsmem_barrier);
  const i64 batch_head_index = blockIdx.x / CLUSTER_SIZE;
  const i64 slot = batch_head_index / NUM_HEADS;
  const int head = batch_head_index % NUM_HEADS;
  if (args.bounds != nullptr) wait_on_dependent_grids();  // bounds is written during this decode step
  const int first_key = args.bounds != nullptr ? args.bounds[slot].first_key : 0;
  const int new_key_index = args.positions[slot] - first_key;
  Element* keys = get_kv_head_pointer(args.cache, slot, head) + first_key * HEAD_DIM;
  Element* values = get_kv_head_pointer(args.cache, slot, NUM_HEADS + head) + first_key * HEAD_DIM;
  int chunk_begin = get_block_rank_in_cluster() * kKeysPerChunk;
  KvChunk chunk;
  chunk.load_chunk(keys, values, chunk_begin, new_key_index);
  if (get_block_rank_in_cluster() == 0 && threadIdx.x < 2) {
    constexpr int kLoadedKeys = CLUSTER_SIZE * kKeysPerChunk, kMaxPrefetchKeys = 256;
    prefetch_l2((threadIdx.x == 0 ? keys : values) + kLoadedKeys * HEAD_DIM,
                minimum(new_key_index - kLoadedKeys, kMaxPrefetchKeys) * HEAD_DIM);
  }

  wait_on_dependent_grids();
  auto query = to_floats(load_lane_vector(args.qkv + slot * 3 * kHiddenSize + head * HEAD_DIM));
  const Vector128 key = load_lane_vector(get_qkv_pointer(args.qkv, slot, head));
  const Vector128 value = load_lane_vector(get_qkv_pointer(args.qkv, slot, NUM_HEADS + head));
#pragma unroll
  for (float& element : query.values) element *= args.scale * kLog2E;
  // Every lane group initializes row_max to the new key's score, so that row_max is never -infinity.
  PartialSoftmax partial{dot(query, key)};
  const bool owns_new_key = get_block_rank_in_cluster() == 0 && get_lane_group_index() == 0;
  partial.accumulate(owns_new_key ? partial.row_max : -kInfinity, value);
  if (owns_new_key && has_column()) {
    *reinterpret_cast<Vector128*>(keys + new_key_index * HEAD_DIM + get_lane_column()) = key;
    *reinterpret_cast<Vector128*>(values + new_key_index * HEAD_DIM + get_lane_column()) = value;
  }
  while (chunk_begin < new_key_index) {
    chunk.accumulate_into(partial, query, chunk_begin, new_key_index);
    chunk_begin += CLUSTER_SIZE * kKeysPerChunk;
    if (chunk_begin < new_key_index) chunk.load_chunk(keys, values, chunk_begin, new_key_index);
  }
  combine_partials(partial, dsmem_barrier[0], args.out + batch_head_index * HEAD_DIM);
}
