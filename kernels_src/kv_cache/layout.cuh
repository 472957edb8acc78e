// KV cache addressing. Constants: BATCH_SIZE, NUM_HEADS, HEAD_DIM, MAX_SEQ_LEN.
#pragma once

#include "abi/kv_cache.h"
#include "common/vector_io.cuh"

namespace kiln {

constexpr int kVectorSize = get_vector_size(HEAD_DIM);
constexpr int kHiddenSize = NUM_HEADS * HEAD_DIM;

/// A slot holds NUM_HEADS key matrices and then NUM_HEADS value matrices, each [MAX_SEQ_LEN, HEAD_DIM].
/// A `kv_head` index selects one of them.
constexpr int kKvHeadsPerSlot = 2 * NUM_HEADS;

inline Element* get_kv_head_pointer(Element* cache, i64 slot, int kv_head) {
  return cache + (slot * kKvHeadsPerSlot + kv_head) * MAX_SEQ_LEN * HEAD_DIM;
}

/// Returns the key or value vector `kv_head` in `row` of qkv. A row holds the queries, the keys, then the values.
inline const Element* get_qkv_pointer(const Element* qkv, i64 row, int kv_head) {
  return qkv + row * 3 * kHiddenSize + kHiddenSize + static_cast<i64>(kv_head) * HEAD_DIM;
}

inline void copy_vector(Element* destination, const Element* source) {
  *reinterpret_cast<AlignedArray<Element, kVectorSize>*>(destination) =
      *reinterpret_cast<const AlignedArray<Element, kVectorSize>*>(source);
}

}  // namespace kiln
