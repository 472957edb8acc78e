// Causal attention backward pass for K and V on sm_90 with TMA and wgmma. It runs after sm90_attention_backward_dq.cu,
// which writes LSE and delta to row_stats:
//   P = exp(scale * Q K^T - LSE),   dS = P * (dropout(dO V^T) - delta)
//   dV = dropout(P)^T dO,           dK = scale * dS^T Q
//
// Shapes and constants are those of sm90_attention_backward_dq.cu. This kernel writes the K and V components of d_qkv.
//
// Each consumer warpgroup keeps 64 keys and values resident while Q and dO are streamed; see sm90_attention.cuh. Scores
// are computed transposed (rows are keys), so P^T and dS^T are already operand A of the dV and dK GEMMs. TMA zero-fills
// queries at or beyond SEQ_LEN, so they contribute nothing.
#include "attention/sm90_attention.cuh"

using namespace kiln;

constexpr int kWarpgroupsHeadDim64 = 3;  // tune: 2 3
constexpr int kStoreStages = 2;          // tune: 1 2
constexpr int kConsumerWarpgroups = HEAD_DIM == 64 && !HAS_DROPOUT ? kWarpgroupsHeadDim64 : 2;

struct StreamedQueryTiles {
  HeadTile q, d_out;
  SoftmaxRowStats row_stats;

  static constexpr u32 kStatsBytes =
      sizeof(SoftmaxRowStats) - (HAS_DROPOUT ? 0 : sizeof(SoftmaxRowStats::dropout_row_seeds));
  static constexpr u32 kTransactionBytes = 2 * sizeof(HeadTile) + kStatsBytes;

  void tma_load(const Sm90AttentionBackwardArgs& args, SeqTileCoord seq_tile_coord, MBarrier& full_barrier) {
    q.tma_load(args.qkv, seq_tile_coord, QkvComponent::q, full_barrier);
    d_out.tma_load(args.d_out, seq_tile_coord, full_barrier);
    cp_async_bulk(&row_stats, args.row_stats + seq_tile_coord.get_stats_index(), kStatsBytes, full_barrier);
  }
};

// The resident K and V tiles do not fit in registers, so wgmma reads them from shared memory.
using Kernel = PersistentAttentionKernel<OuterLoop::keys, KvTiles, StreamedQueryTiles, kConsumerWarpgroups,
                                         HEAD_DIM == 64 ? 2 : 1, TmaStorePipeline<kStoreStages, !FP8_FORMAT>>;

__forceinline__ void compute_dkdv_tile(const Kernel::ConsumerTask& task, const Sm90AttentionBackwardArgs& args,
                                       const DropoutMask& dropout_mask) {
  const float softmax_scale_log2 = args.scale * kLog2E;
  const int row_bounds[] = {task.get_bound(args.bounds, 0), task.get_bound(args.bounds, 1)};
  OutputAccumulator d_k, d_v;
  // Mainloop over query tiles. Step 0 is the diagonal tile.
#pragma unroll 1
  for (int step = 0; step < task.step_count; ++step) {
    const StreamedQueryTiles& streamed = task.wait_for_streamed_tiles(step);
    const SoftmaxRowStats& row_stats = streamed.row_stats;
    // Issue S^T = K Q^T and dP^T = V dO^T.
    AccumFragment p, d_p;
    warpgroup_arrive();
    issue_score_gemm(p, task.get_resident_tiles().k.subtiles, streamed.q);
    issue_score_gemm(d_p, task.get_resident_tiles().v.subtiles, streamed.d_out);
    // Recompute P^T while the dP^T GEMM runs.
    warpgroup_wait<1>(p);
    if (step == 0) apply_causal_mask<OuterLoop::keys>(p, task.warp);
    apply_bounds_mask<OuterLoop::keys>(p, row_bounds, task.get_streamed_position(step));
    p.for_each([&](float& value, int, int c) {
      value = fast_exp2(fmaf(value, softmax_scale_log2, -row_stats.lse_log2[AccumFragment::get_column(c)]));
    });
    // Overwrite dP^T with dS^T, and apply dropout to P^T.
    warpgroup_wait<0>(d_p);
    d_p.for_each([&](float& value, int r, int c) {
      const float dropout_scale =
          HAS_DROPOUT
              ? dropout_mask.get_scale(row_stats.dropout_row_seeds[AccumFragment::get_column(c)], task.get_position(r))
              : 1;
      value = p(r, c) * (value * dropout_scale - row_stats.delta[AccumFragment::get_column(c)]);
      p(r, c) *= dropout_scale;
    });
    const Bf16Fragment p_fragment = p.to_fragment_a();
    const Bf16Fragment d_scores = d_p.to_fragment_a();
    // dV += dropout(P)^T dO, dK += dS^T Q.
    warpgroup_arrive(d_k, d_v);
    issue_wgmma<BLayout::n_major>(d_v, p_fragment, streamed.d_out.subtiles);
    issue_wgmma<BLayout::n_major>(d_k, d_scores, streamed.q.subtiles);
    warpgroup_commit_batch();
    warpgroup_wait<0>(d_k, d_v);
    task.release_streamed_tiles(step);
  }
  // Epilogue: backpropagate dK through RoPE and QK-norm, scale it, and store dK and dV.
  if constexpr (HAS_QK_NORM || ROPE_FREQUENCY_RATIO_BITS != 0) {
    Bf16Fragment k[kHeadDimTileCount];
    task.get_resident_tiles().k.load_fragments(k, task.warp);
    task.apply_qk_norm_rope_backward(d_k, k, args.inv_rms, QkvComponent::k);
  }
  task.release_resident_tiles();

  d_k.for_each([&](float& value, int, int) { value *= args.scale; });
  task.store_gradient(d_k, args, QkvComponent::k);
  task.store_gradient(d_v, args, QkvComponent::v);
}

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, 1)
    sm90_attention_backward_dkdv(const __grid_constant__ Sm90AttentionBackwardArgs args) {
  Kernel::run(args, args.d_qkv, [&](const Kernel::ConsumerTask& task) {
    compute_dkdv_tile(task, args, make_attention_dropout_mask(args.dropout));
  });
}
