// Indexing of the packed QKV layout, and the window and document mask, for all attention kernels. qkv is
// [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM] and out is [BATCH_SIZE, SEQ_LEN, NUM_HEADS, HEAD_DIM].
// Constants: BATCH_SIZE, SEQ_LEN, NUM_HEADS, HEAD_DIM, HAS_DROPOUT, HAS_ATTENTION_BOUNDS.
#pragma once

#include "abi/attention_bounds.h"
#include "common/reduce.cuh"
#include "math/random.h"

namespace kiln {

constexpr int kOutStride = NUM_HEADS * HEAD_DIM;  // elements per position of out and d_out
constexpr int kQkvStride = 3 * kOutStride;        // elements per position of qkv and d_qkv

/// The dimension that is partitioned across blocks: queries (forward, dQ) or keys (dK/dV). The mainloop iterates over
/// the other dimension.
enum class OuterLoop { queries, keys };

/// For a query, returns the first key that it attends to; for a key, the last query that attends to it. `position` is
/// clamped to SEQ_LEN - 1.
template <OuterLoop kOuterLoop>
inline int get_attention_bound(const AttentionBounds* bounds, int batch, int position) {
  if constexpr (!HAS_ATTENTION_BOUNDS) return kOuterLoop == OuterLoop::queries ? 0 : SEQ_LEN - 1;
  const AttentionBounds& position_bounds = bounds[static_cast<i64>(batch) * SEQ_LEN + minimum(position, SEQ_LEN - 1)];
  return kOuterLoop == OuterLoop::queries ? position_bounds.first_key : position_bounds.last_query;
}

/// Applies the sliding window and document mask: sets scores outside `row_bounds` to -infinity. Rows are positions of
/// the kOuterLoop dimension, and columns are positions of the other dimension, starting at `first_column`.
template <OuterLoop kOuterLoop, class ScoreAccumulator, int kRowsPerThread>
__forceinline__ void apply_bounds_mask(ScoreAccumulator& scores, const int (&row_bounds)[kRowsPerThread],
                                       int first_column) {
  const auto is_masked = [&](int r, int c) {
    const int offset = ScoreAccumulator::get_column(c) - ScoreAccumulator::get_column(0);  // compile-time constant
    const int limit = row_bounds[r] - first_column - ScoreAccumulator::get_column(0);
    return kOuterLoop == OuterLoop::queries ? offset < limit : offset > limit;
  };
  // Bounds are nondecreasing in the row index, so testing one extreme element shows whether any score is masked.
  if (!HAS_ATTENTION_BOUNDS ||
      !(kOuterLoop == OuterLoop::queries ? is_masked(kRowsPerThread - 1, 0)
                                         : is_masked(0, ScoreAccumulator::kColumnsPerThread - 1)))
    return;
  scores.for_each([&](float& score, int r, int c) {
    if (is_masked(r, c)) score = -kInfinity;
  });
}

/// Maps blockIdx.x to kBlockRows positions of one head. Under the causal mask, the last queries and the first keys have
/// the most work, so within a head their blocks are scheduled first.
template <int kBlockRows, OuterLoop kOuterLoop>
struct AttentionBlock {
  static constexpr int kBlocksPerHead = ceil_div(SEQ_LEN, kBlockRows);
  static constexpr i64 kBlockCount = static_cast<i64>(BATCH_SIZE) * NUM_HEADS * kBlocksPerHead;

  int batch_head = blockIdx.x / kBlocksPerHead;  // batch * NUM_HEADS + head
  int first_position =
      (kOuterLoop == OuterLoop::keys ? blockIdx.x % kBlocksPerHead : kBlocksPerHead - 1 - blockIdx.x % kBlocksPerHead) *
      kBlockRows;

  // Element offsets of the head's position 0.
  i64 get_q_offset() const {
    return static_cast<i64>(batch_head / NUM_HEADS) * SEQ_LEN * kQkvStride + batch_head % NUM_HEADS * HEAD_DIM;
  }
  i64 get_k_offset() const { return get_q_offset() + kOutStride; }
  i64 get_v_offset() const { return get_q_offset() + 2 * kOutStride; }
  i64 get_out_offset() const {
    return static_cast<i64>(batch_head / NUM_HEADS) * SEQ_LEN * kOutStride + batch_head % NUM_HEADS * HEAD_DIM;
  }

  /// Index of `query` in lse and delta, which is also its row in the dropout mask.
  i64 get_row_index(int query) const { return static_cast<i64>(batch_head) * SEQ_LEN + query; }

  int get_bound(const AttentionBounds* bounds, int position) const {
    return get_attention_bound<kOuterLoop>(bounds, batch_head / NUM_HEADS, position);
  }

  /// The outermost bound over all positions of the block.
  int get_block_bound(const AttentionBounds* bounds) const {
    return get_bound(bounds, kOuterLoop == OuterLoop::queries ? first_position : first_position + kBlockRows - 1);
  }
};

inline DropoutMask make_attention_dropout_mask(DropoutParams dropout_params) {
  return {dropout_params, static_cast<i64>(NUM_HEADS) * SEQ_LEN};
}

}  // namespace kiln
