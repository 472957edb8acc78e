// Causal attention backward pass for Q on sm_90 with TMA and wgmma:
//   P = exp(scale * Q K^T - LSE),          delta = rowsum(dO * O)
//   dS = P * (dropout(dO V^T) - delta),    dQ = scale * dS K
//
// Shapes (row-major): qkv and d_qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]; out and d_out [BATCH_SIZE, SEQ_LEN,
// NUM_HEADS, HEAD_DIM]; lse [BATCH_SIZE, NUM_HEADS, SEQ_LEN]. HEAD_DIM is 64 or 128. Inputs are bf16, except lse
// (fp32). d_qkv is stored in bf16, or in FP8 if FP8_FORMAT is nonzero.
// Constants: see Sm90AttentionBackwardArgs.
//
// Each consumer warpgroup keeps Q and dO of 64 queries in registers while K and V are streamed; see sm90_attention.cuh.
// It also writes row_stats for sm90_attention_backward_dkdv.cu. Recomputing P in both kernels is cheaper than a
// deterministic reduction of dQ across blocks.
#include "attention/sm90_attention.cuh"

using namespace kiln;

constexpr int kWarpgroupsHeadDim64 = 3;  // tune: 2 3
constexpr int kConsumerWarpgroups = HEAD_DIM == 64 && !HAS_DROPOUT ? kWarpgroupsHeadDim64 : 2;

struct ResidentQueryTiles {
  HeadTile q, out, d_out;

  static constexpr u32 kTransactionBytes = 3 * sizeof(HeadTile);

  void tma_load(const Sm90AttentionBackwardArgs& args, SeqTileCoord seq_tile_coord, MBarrier& full_barrier) {
    q.tma_load(args.qkv, seq_tile_coord, QkvComponent::q, full_barrier);
    out.tma_load(args.out, seq_tile_coord, full_barrier);
    d_out.tma_load(args.d_out, seq_tile_coord, full_barrier);
  }
};

using Kernel = PersistentAttentionKernel<OuterLoop::queries, ResidentQueryTiles, KvTiles, kConsumerWarpgroups, 1,
                                         TmaStorePipeline<1, !FP8_FORMAT>>;

/// Returns rowsum(a * b) for this thread's two rows.
__forceinline__ FloatVector<2> compute_row_dots(const Bf16Fragment (&a)[kHeadDimTileCount],
                                                const Bf16Fragment (&b)[kHeadDimTileCount]) {
  FloatVector<2> dots;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int c = 0; c < OutputAccumulator::kColumnsPerThread; ++c)
      dots[r] += get_element(a[c / 16], r, c % 16) * get_element(b[c / 16], r, c % 16);
    dots[r] = warp_reduce<4>(dots[r]);
  }
  return dots;
}

__forceinline__ void compute_dq_tile(const Kernel::ConsumerTask& task, const Sm90AttentionBackwardArgs& args,
                                     const DropoutMask& dropout_mask) {
  // Prologue: read LSE, copy Q, O and dO to registers, and compute delta.
  FloatVector<2> lse_log2;
  u32 dropout_row_seeds[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (task.seq_tile_coord.is_within_seq_len(task.get_row_in_tile(r)))
      lse_log2[r] = args.lse[task.seq_tile_coord.get_row_index(task.get_row_in_tile(r))] * kLog2E;
    dropout_row_seeds[r] = dropout_mask.get_row_seed(task.seq_tile_coord.get_row_index(task.get_row_in_tile(r)));
  }
  Bf16Fragment q[kHeadDimTileCount], out[kHeadDimTileCount], d_out[kHeadDimTileCount];
  task.get_resident_tiles().q.load_fragments(q, task.warp);
  task.get_resident_tiles().out.load_fragments(out, task.warp);
  task.get_resident_tiles().d_out.load_fragments(d_out, task.warp);
  const FloatVector<2> delta = compute_row_dots(out, d_out);
  task.release_resident_tiles();

  const float softmax_scale_log2 = args.scale * kLog2E;
  const int row_bounds[] = {task.get_bound(args.bounds, 0), task.get_bound(args.bounds, 1)};
  AccumFragment p;
  OutputAccumulator d_q;
  // Issues dP = dO V^T and returns dS in bf16. The GEMM S = Q K^T of `step` must already have been issued into `p`.
  const auto compute_d_scores = [&](int step, bool is_diagonal) {
    AccumFragment d_p;
    warpgroup_arrive();
    issue_score_gemm(d_p, d_out, task.get_streamed_tiles(step).v);
    warpgroup_wait<1>(p);
    if (is_diagonal) apply_causal_mask<OuterLoop::queries>(p, task.warp);
    apply_bounds_mask<OuterLoop::queries>(p, row_bounds, task.get_streamed_position(step));
    p.for_each([&](float& value, int r, int) { value = fast_exp2(fmaf(value, softmax_scale_log2, -lse_log2[r])); });
    warpgroup_wait<0>(d_p);
    d_p.for_each([&](float& value, int r, int c) {
      if constexpr (HAS_DROPOUT)
        value *= dropout_mask.get_scale(dropout_row_seeds[r],
                                        task.get_streamed_position(step) + AccumFragment::get_column(c));
      value = p(r, c) * (value - delta[r]);
    });
    return d_p.to_fragment_a();
  };

  // Step 0: the diagonal tile, the only one that needs the causal mask.
  task.wait_for_streamed_tiles(0);
  warpgroup_arrive();
  issue_score_gemm(p, q, task.get_streamed_tiles(0).k);
  Bf16Fragment d_scores = compute_d_scores(0, true);
  // Mainloop: dQ += dS K for the previous step is issued together with S = Q K^T for this step. Do not issue all three
  // GEMMs of one step in the same iteration: ptxas from CUDA 13.0 then allocates d_scores to registers
  // that still hold q.
#pragma unroll 1
  for (int step = 1; step < task.step_count; ++step) {
    task.wait_for_streamed_tiles(step);
    warpgroup_arrive(d_q);
    issue_wgmma<BLayout::n_major>(d_q, d_scores, task.get_streamed_tiles(step - 1).k.subtiles);
    warpgroup_commit_batch();
    issue_score_gemm(p, q, task.get_streamed_tiles(step).k);
    warpgroup_wait<1>(d_q);  // frees the registers of d_scores for the next compute_d_scores
    task.release_streamed_tiles(step - 1);
    d_scores = compute_d_scores(step, false);
  }
  // dQ += dS K for the last step.
  warpgroup_arrive(d_q);
  issue_wgmma<BLayout::n_major>(d_q, d_scores, task.get_streamed_tiles(task.step_count - 1).k.subtiles);
  warpgroup_commit_batch();

  // Epilogue: store row_stats while that GEMM runs; scale dQ, backpropagate it through RoPE and QK-norm, and store it.
  SoftmaxRowStats& row_stats = args.row_stats[task.seq_tile_coord.get_stats_index()];
#pragma unroll
  for (int r = 0; r < 2 && get_lane_id() % 4 == 0; ++r) {
    row_stats.lse_log2[task.get_row_in_tile(r)] = lse_log2[r];
    row_stats.delta[task.get_row_in_tile(r)] = delta[r];
    if constexpr (HAS_DROPOUT) row_stats.dropout_row_seeds[task.get_row_in_tile(r)] = dropout_row_seeds[r];
  }
  warpgroup_wait<0>(d_q);
  task.release_streamed_tiles(task.step_count - 1);
  d_q.for_each([&](float& value, int, int) { value *= args.scale; });
  task.apply_qk_norm_rope_backward(d_q, q, args.inv_rms, QkvComponent::q);
  task.store_gradient(d_q, args, QkvComponent::q);
}

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, 1)
    sm90_attention_backward_dq(const __grid_constant__ Sm90AttentionBackwardArgs args) {
  Kernel::run(args, args.d_qkv, [&](const Kernel::ConsumerTask& task) {
    compute_dq_tile(task, args, make_attention_dropout_mask(args.dropout));
  });
}
