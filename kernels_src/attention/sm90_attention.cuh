// Persistent, warp-specialized skeleton of the three sm_90 attention kernels (forward, dQ, dK/dV).
//
// A head's sequence is divided into tiles of 64 positions. Each consumer warpgroup keeps one tile of the outer loop
// dimension (queries or keys) resident, and a producer thread streams the tiles of the other dimension to all
// warpgroups with TMA. While one warpgroup computes exponentials, another uses the tensor cores.
//
// Tiles are numbered by an traversal index: first to last if the outer loop is over keys, last to first if it is over
// queries. Under the causal mask, resident tile i then needs streamed tile i (the diagonal) and all later ones:
//
//   traversal index   0         1         2         3     ...
//   warpgroup 0   diagonal  full      full      full
//   warpgroup 1   skipped   diagonal  full      full
//   warpgroup 2   skipped   skipped   diagonal  full
//
// With HAS_ATTENTION_BOUNDS, each warpgroup stops at the last streamed tile within its bounds.
//
// A work tile is kConsumerWarpgroups consecutive resident tiles of one head. Blocks claim work tiles from an atomic
// counter, in the L2-aware order of FlashAttention (Dao et al.); see kL2HeadGroupSize.
#pragma once

#include "abi/fp8.h"
#include "attention/qkv_layout.cuh"
#include "rope/rope.cuh"

// Specific to sm_90.
#include "abi/sm90_attention.h"
#include "common/sm90/tma_store.cuh"
#include "common/sm90/wgmma.cuh"

namespace kiln {

constexpr int kSeqTileCount = ceil_div(SEQ_LEN, kTileDim);
constexpr int kHeadDimTileCount = HEAD_DIM / kTileDim;
constexpr int kBatchHeadCount = BATCH_SIZE * NUM_HEADS;

/// A warp's [16, HEAD_DIM] accumulator for O, dQ, dK or dV.
using OutputAccumulator = Accumulator<kWarpTileRows, HEAD_DIM>;

enum class QkvComponent { q, k, v };

/// Identifies one tile of 64 positions of one head.
struct SeqTileCoord {
  int batch_head;  // batch * NUM_HEADS + head
  int seq_tile;

  /// TMA coordinates in a tensor with the layout of qkv or, for QkvComponent::q, with the layout of out.
  TileCoord get_tile_coord(QkvComponent component = QkvComponent::q, int subtile = 0) const {
    return {seq_tile * kTileDim,
            static_cast<int>(component) * kOutStride + batch_head % NUM_HEADS * HEAD_DIM + subtile * kTileDim,
            batch_head / NUM_HEADS};
  }
  i64 get_stats_index() const { return i64{batch_head} * kSeqTileCount + seq_tile; }

  /// Index of a query in lse, which is also its row in the dropout mask.
  i64 get_row_index(int row_in_tile) const { return i64{batch_head} * SEQ_LEN + seq_tile * kTileDim + row_in_tile; }
  bool is_within_seq_len(int row_in_tile) const {
    return SEQ_LEN % kTileDim == 0 || seq_tile * kTileDim + row_in_tile < SEQ_LEN;
  }
};

/// A [64, HEAD_DIM] tile in shared memory, stored as 64x64 subtiles.
struct HeadTile {
  SmemTile64x64 subtiles[kHeadDimTileCount];

  __forceinline__ void tma_load(const TensorMap64x64& tensor_map, SeqTileCoord seq_tile_coord, QkvComponent component,
                                MBarrier& full_barrier) {
#pragma unroll
    for (int subtile = 0; subtile < kHeadDimTileCount; ++subtile)
      subtiles[subtile].tma_load(tensor_map, seq_tile_coord.get_tile_coord(component, subtile), full_barrier);
  }

  /// For O and dO, whose heads have the same columns as those of Q in qkv.
  __forceinline__ void tma_load(const TensorMap64x64& tensor_map, SeqTileCoord seq_tile_coord, MBarrier& full_barrier) {
    tma_load(tensor_map, seq_tile_coord, QkvComponent::q, full_barrier);
  }

  __forceinline__ void load_fragments(Bf16Fragment (&fragments)[kHeadDimTileCount], int warp) {
#pragma unroll
    for (int subtile = 0; subtile < kHeadDimTileCount; ++subtile)
      fragments[subtile] = subtiles[subtile].load_fragment(warp * kWarpTileRows);
  }
};

/// Issues and commits scores = A * B^T. `a` is the resident operand, in shared memory or registers; `b` is streamed.
template <class OperandA>
__forceinline__ void issue_score_gemm(AccumFragment& scores, const OperandA (&a)[kHeadDimTileCount],
                                      const HeadTile& b) {
  issue_wgmma<BLayout::k_major, false>(scores, a[0], b.subtiles);
  if constexpr (kHeadDimTileCount == 2) issue_wgmma<BLayout::k_major>(scores, a[1], b.subtiles + 1);
  warpgroup_commit_batch();
}

/// For the diagonal tile: sets scores to -infinity where key > query. Rows are positions of the kOuterLoop dimension.
template <OuterLoop kOuterLoop>
__forceinline__ void apply_causal_mask(AccumFragment& scores, int warp) {
  const int diagonal_offset = warp * kWarpTileRows + AccumFragment::get_row(0) - AccumFragment::get_column(0);
  scores.for_each([&](float& score, int r, int c) {
    // compile-time constant
    const int column_offset = AccumFragment::get_column(c) - AccumFragment::get_column(0) - 8 * r;
    if (kOuterLoop == OuterLoop::queries ? column_offset > diagonal_offset : column_offset < diagonal_offset)
      score = -kInfinity;
  });
}

/// K and V tiles: streamed in the forward and dQ kernels, resident in the dK/dV kernel.
struct KvTiles {
  HeadTile k, v;

  static constexpr u32 kTransactionBytes = 2 * sizeof(HeadTile);

  template <class Args>
  __forceinline__ void tma_load(const Args& args, SeqTileCoord seq_tile_coord, MBarrier& full_barrier) {
    k.tma_load(args.qkv, seq_tile_coord, QkvComponent::k, full_barrier);
    v.tma_load(args.qkv, seq_tile_coord, QkvComponent::v, full_barrier);
  }
};

/// Counter of the dynamic tile scheduler; a block's first work tile is blockIdx.x. Each launch increments it
/// kWorkTileCount times, so atomicInc wraps it back to 0.
__device__ u32 tile_counter = 0;  // NOLINT(misc-definitions-in-headers): a kernel is one translation unit

/// ResidentTiles and StreamedTiles are structs of tiles that provide kTransactionBytes and
/// tma_load(args, seq_tile_coord, full_barrier). Resident tiles have kResidentStages buffers; 1 is sufficient if the
/// consumer copies them to registers and releases them immediately.
template <OuterLoop kOuterLoop, class ResidentTiles, class StreamedTiles, int kConsumerWarpgroups, int kResidentStages,
          class StorePipeline>
class PersistentAttentionKernel {
  static constexpr int kWorkTilesPerHead = ceil_div(kSeqTileCount, kConsumerWarpgroups);
  static constexpr int kWorkTileCount = kBatchHeadCount * kWorkTilesPerHead;
  static constexpr int kBlockCount = minimum(kWorkTileCount, SM_COUNT);

  /// L2-aware tile scheduling from FlashAttention (Dao et al.): heads are processed in groups whose streamed tiles fit
  /// in kL2BudgetBytes, and within a group the work tiles are ordered by longest processing time first.
  static constexpr i64 kL2BudgetBytes = i64{12} << 20;
  static constexpr int kL2HeadGroupSize =
      ceil_div(kBatchHeadCount,
               ceil_div(i64{kBatchHeadCount} * kSeqTileCount * StreamedTiles::kTransactionBytes, kL2BudgetBytes));

  /// Shared memory whose size does not depend on kStages.
  struct FixedStorage {
    ResidentTiles resident[kResidentStages][kConsumerWarpgroups];
    typename StorePipeline::SharedStorage store_stages[kConsumerWarpgroups];
    float column_sums[kConsumerWarpgroups][4][kTileDim];
  };
  static constexpr int kStages = minimum<int>(8, (kMaxSmemBytes - 1024 - sizeof(FixedStorage)) / sizeof(StreamedTiles));

  struct SharedStorage : FixedStorage {
    StreamedTiles streamed[kStages];
    TmaPipeline<kResidentStages> resident_pipeline;
    TmaPipeline<kStages> streamed_pipeline;
    int tile_indices[kResidentStages];
    /// With HAS_ATTENTION_BOUNDS: each warpgroup's exclusive end index among the work tile's streamed tiles.
    int streamed_tile_ends[kResidentStages][kConsumerWarpgroups];
  };

  /// Decodes a scheduler `tile_index` into a head and the traversal index of warpgroup 0's resident tile.
  struct WorkTile {
    int batch_head, first_traversal_index;

    explicit WorkTile(u32 tile_index) {
      const u32 first_batch_head = tile_index / (kL2HeadGroupSize * kWorkTilesPerHead) * kL2HeadGroupSize;
      const u32 index_in_group = tile_index % (kL2HeadGroupSize * kWorkTilesPerHead);
      const u32 head_count = kBatchHeadCount % kL2HeadGroupSize == 0
                                 ? kL2HeadGroupSize
                                 : minimum<u32>(kL2HeadGroupSize, kBatchHeadCount - first_batch_head);
      batch_head = first_batch_head + index_in_group % head_count;
      first_traversal_index = index_in_group / head_count * kConsumerWarpgroups;
    }

    /// Number of streamed tiles under the causal mask alone.
    int count_causal_tiles() const { return kSeqTileCount - first_traversal_index; }
    SeqTileCoord get_block_coord(int traversal_offset) const {
      return {batch_head, kOuterLoop == OuterLoop::keys ? first_traversal_index + traversal_offset
                                                        : count_causal_tiles() - 1 - traversal_offset};
    }

    /// Exclusive end of the streamed tiles that `warpgroup` needs, relative to first_traversal_index.
    int get_streamed_tile_end(int warpgroup, const AttentionBounds* bounds) const {
      if (!HAS_ATTENTION_BOUNDS || warpgroup >= count_causal_tiles()) return count_causal_tiles();
      const int outermost_position =
          get_block_coord(warpgroup).seq_tile * kTileDim + (kOuterLoop == OuterLoop::keys ? kTileDim - 1 : 0);
      const int bound_tile =
          get_attention_bound<kOuterLoop>(bounds, batch_head / NUM_HEADS, outermost_position) / kTileDim;
      return kOuterLoop == OuterLoop::keys ? bound_tile - first_traversal_index + 1 : count_causal_tiles() - bound_tile;
    }
  };

 public:
  static constexpr int kThreads = 128 * (kConsumerWarpgroups + 1);
  static constexpr LaunchConfig kLaunchConfig{
      .block_count = kBlockCount, .threads_per_block = kThreads, .smem_bytes = sizeof(SharedStorage), .use_pdl = true};

  /// One consumer warp's state for one work tile. The warp must release its resident tiles and the streamed tiles of
  /// every step.
  struct ConsumerTask {
    SharedStorage& smem;
    StorePipeline& store_pipeline;
    int warpgroup, warp;
    SeqTileCoord seq_tile_coord;
    int step_count;  // number of streamed tiles; step 0 is the diagonal tile
    u32 work_iteration, first_load_index;

    ResidentTiles& get_resident_tiles() const { return smem.resident[work_iteration % kResidentStages][warpgroup]; }
    /// Uses one arrival per thread, because every thread reads the stage's tile index from shared memory.
    void release_resident_tiles() const { smem.resident_pipeline.consumer_release_per_thread(work_iteration); }

    StreamedTiles& get_streamed_tiles(int step) const { return smem.streamed[(first_load_index + step) % kStages]; }
    StreamedTiles& wait_for_streamed_tiles(int step) const {
      smem.streamed_pipeline.consumer_wait(first_load_index + step);
      return get_streamed_tiles(step);
    }
    void release_streamed_tiles(int step) const { smem.streamed_pipeline.consumer_release(first_load_index + step); }

    /// Sequence position of the first row of the tile that is streamed at `step`.
    int get_streamed_position(int step) const {
      return (kOuterLoop == OuterLoop::keys ? seq_tile_coord.seq_tile + step : seq_tile_coord.seq_tile - step) *
             kTileDim;
    }

    /// Row within the resident tile for the thread-local row index `r`.
    int get_row_in_tile(int r) const { return warp * kWarpTileRows + AccumFragment::get_row(r); }

    int get_position(int r) const { return seq_tile_coord.seq_tile * kTileDim + get_row_in_tile(r); }
    int get_bound(const AttentionBounds* bounds, int r) const {
      return get_attention_bound<kOuterLoop>(bounds, seq_tile_coord.batch_head / NUM_HEADS, get_position(r));
    }

    /// Fused form of rope/qk_norm_rope_backward.cu. `y` holds the resident queries or keys, after QK-norm and RoPE.
    __forceinline__ void apply_qk_norm_rope_backward(OutputAccumulator& accum,
                                                     const Bf16Fragment (&y)[kHeadDimTileCount], const float* inv_rms,
                                                     QkvComponent component) const {
      constexpr int kColumnsPerThread = OutputAccumulator::kColumnsPerThread;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if constexpr (HAS_QK_NORM) {
          const i64 row = i64{seq_tile_coord.batch_head / NUM_HEADS} * SEQ_LEN + minimum(get_position(r), SEQ_LEN - 1);
          const float row_inv_rms =
              inv_rms[(2 * row + static_cast<int>(component)) * NUM_HEADS + seq_tile_coord.batch_head % NUM_HEADS];
          float mean_dot = 0;
#pragma unroll
          for (int c = 0; c < kColumnsPerThread; ++c) mean_dot += accum(r, c) * get_element(y[c / 16], r, c % 16);
          mean_dot = warp_reduce<4>(mean_dot) * (1.0F / HEAD_DIM);
#pragma unroll
          for (int c = 0; c < kColumnsPerThread; ++c)
            accum(r, c) = (accum(r, c) - get_element(y[c / 16], r, c % 16) * mean_dot) * row_inv_rms;
        }
#pragma unroll
        for (int c = 0; c < kColumnsPerThread / 2; ++c)
          rotate_pair<RopeDirection::inverse>(accum(r, c), accum(r, c + kColumnsPerThread / 2), get_position(r),
                                              OutputAccumulator::get_column(c));
      }
    }

    __forceinline__ AccumFragment store_subtile(OutputAccumulator& accum, int subtile, QkvComponent component) const {
      AccumFragment fragment = get_fragment(accum, subtile);
      store_pipeline.store_fragment(fragment, seq_tile_coord.get_tile_coord(component, subtile));
      return fragment;
    }

    /// Stores one component of d_qkv and, with HAS_BIAS, its column sums over the tile (a partial bias gradient).
    __forceinline__ void store_gradient(OutputAccumulator& accum, const Sm90AttentionBackwardArgs& args,
                                        QkvComponent component) const {
      auto& warp_partials = smem.column_sums[warpgroup];
#pragma unroll
      for (int subtile = 0; subtile < kHeadDimTileCount; ++subtile) {
        AccumFragment fragment = store_subtile(accum, subtile, component);
        if constexpr (!HAS_BIAS) continue;
        FloatVector<2> column_sum = compute_column_sums(fragment);
        sync_warpgroup(warpgroup);  // warp 0 has finished reading the previous partial sums
        store_elements(&warp_partials[warp][2 * get_lane_id()], column_sum);
        sync_warpgroup(warpgroup);  // all 4 warps have written their partial sums
        if (warp != 0) continue;
#pragma unroll
        for (int other_warp = 1; other_warp < 4; ++other_warp)
          column_sum += load_elements<2>(&warp_partials[other_warp][2 * get_lane_id()]);
        const TileCoord tile_coord = seq_tile_coord.get_tile_coord(component, subtile);
        store_elements(args.d_bias_partials +
                           (i64{tile_coord.batch} * kSeqTileCount + seq_tile_coord.seq_tile) * kQkvStride +
                           tile_coord.column + 2 * get_lane_id(),
                       column_sum);
      }
    }
  };

  /// Kernel body. Consumer warps call process_task(task) for each work tile in which they have a resident tile.
  template <class Args, class TaskFunction>
  static __forceinline__ void run(const Args& args, const OutputTensorMaps& output_maps, TaskFunction process_task) {
    auto& smem = get_dynamic_smem<SharedStorage>();
    if (threadIdx.x == 0) {
      smem.resident_pipeline.init(128 * kConsumerWarpgroups);
      smem.streamed_pipeline.init(4 * kConsumerWarpgroups);
      fence_barrier_init();
    }
    __syncthreads();  // the initialized mbarriers are visible to all threads
    pdl_wait_and_launch_dependents();
    run_warp_specialized<kConsumerWarpgroups>(
        [&] { run_producer(smem, args); },
        [&](int warpgroup, int warp) { run_consumer(smem, output_maps, warpgroup, warp, process_task); });
  }

 private:
  template <class Args>
  static __forceinline__ void run_producer(SharedStorage& smem, const Args& args) {
    u32 load_index = 0;
    int tile_index = blockIdx.x;
    for (u32 work_iteration = 0;; ++work_iteration) {
      // Publish the next tile index. An index past the end, with no load, tells the consumers to exit.
      smem.resident_pipeline.producer_acquire(work_iteration);
      smem.tile_indices[work_iteration % kResidentStages] = tile_index;
      if (tile_index >= kWorkTileCount) {
        smem.resident_pipeline.producer_expect_tx(work_iteration, 0);
        return;
      }
      const WorkTile work_tile(tile_index);
      const int active_warpgroups = minimum(kConsumerWarpgroups, work_tile.count_causal_tiles());
      // The last active warpgroup has the largest stream end.
      const int streamed_tile_count = work_tile.get_streamed_tile_end(active_warpgroups - 1, args.bounds);
#pragma unroll
      for (int warpgroup = 0; HAS_ATTENTION_BOUNDS && warpgroup < kConsumerWarpgroups; ++warpgroup)
        smem.streamed_tile_ends[work_iteration % kResidentStages][warpgroup] =
            work_tile.get_streamed_tile_end(minimum(warpgroup, active_warpgroups - 1), args.bounds);
      // Load the resident tiles, then stream the others.
      MBarrier& full_barrier = smem.resident_pipeline.producer_expect_tx(
          work_iteration, active_warpgroups * ResidentTiles::kTransactionBytes);
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < active_warpgroups; ++warpgroup)
        smem.resident[work_iteration % kResidentStages][warpgroup].tma_load(args, work_tile.get_block_coord(warpgroup),
                                                                            full_barrier);
#pragma unroll 1
      for (int i = 0; i < streamed_tile_count; ++i, ++load_index) {
        smem.streamed_pipeline.producer_acquire(load_index);
        smem.streamed[load_index % kStages].tma_load(
            args, work_tile.get_block_coord(i),
            smem.streamed_pipeline.producer_expect_tx(load_index, StreamedTiles::kTransactionBytes));
      }
      tile_index = kBlockCount + atomicInc(&tile_counter, kWorkTileCount - 1);
    }
  }

  /// Releases streamed tiles that this warpgroup does not need. It must still wait for each load; otherwise its arrival
  /// would count toward the previous phase of the empty barrier.
  static __forceinline__ void skip_streamed_tiles(SharedStorage& smem, u32 first_load_index, int tile_count) {
#pragma unroll 1
    for (int i = 0; i < tile_count; ++i) {
      smem.streamed_pipeline.consumer_wait(first_load_index + i);
      __syncwarp();  // no lane still waits on the full barrier when the release allows its phase to advance
      smem.streamed_pipeline.consumer_release(first_load_index + i);
    }
  }

  template <class TaskFunction>
  static __forceinline__ void run_consumer(SharedStorage& smem, const OutputTensorMaps& output_maps, int warpgroup,
                                           int warp, TaskFunction& process_task) {
    StorePipeline store_pipeline(smem.store_stages[warpgroup], output_maps, warpgroup, warp);
    u32 load_index = 0;
    for (u32 work_iteration = 0;; ++work_iteration) {
      smem.resident_pipeline.consumer_wait(work_iteration);
      const int tile_index = make_warp_uniform(smem.tile_indices[work_iteration % kResidentStages]);
      if (tile_index >= kWorkTileCount) break;
      const WorkTile work_tile(tile_index);
      const auto read_streamed_tile_end = [&](int warpgroup_index) {
        return HAS_ATTENTION_BOUNDS
                   ? make_warp_uniform(smem.streamed_tile_ends[work_iteration % kResidentStages][warpgroup_index])
                   : work_tile.count_causal_tiles();
      };
      const int streamed_tile_end = read_streamed_tile_end(warpgroup);
      const int streamed_tile_count = read_streamed_tile_end(kConsumerWarpgroups - 1);
      skip_streamed_tiles(smem, load_index, minimum(warpgroup, streamed_tile_count));
      const ConsumerTask task{smem,
                              store_pipeline,
                              warpgroup,
                              warp,
                              work_tile.get_block_coord(warpgroup),
                              streamed_tile_end - warpgroup,
                              work_iteration,
                              load_index + warpgroup};
      if (task.step_count > 0) {
        process_task(task);
      } else {
        task.release_resident_tiles();
      }
      skip_streamed_tiles(smem, load_index + streamed_tile_end, streamed_tile_count - streamed_tile_end);
      load_index += streamed_tile_count;
    }
    store_pipeline.finalize_stores();
  }
};

}  // namespace kiln
