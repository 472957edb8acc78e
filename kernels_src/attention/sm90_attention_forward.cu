// Causal attention forward pass for sm_90 with TMA and wgmma:
//   S = scale * Q K^T,   O = dropout(softmax(S)) V,   LSE = logsumexp(S) per row
//
// Shapes (row-major): qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM] and out [BATCH_SIZE, SEQ_LEN, NUM_HEADS,
// HEAD_DIM] in bf16; lse [BATCH_SIZE, NUM_HEADS, SEQ_LEN] in fp32. HEAD_DIM is 64 or 128. If FP8_FORMAT is nonzero, out
// is also stored in FP8.
// Constants: see Sm90AttentionArgs.
//
// Each consumer warpgroup keeps 64 queries in registers while K and V are streamed; sm90_attention.cuh has the pipeline
// and the tile scheduler. The softmax of each step overlaps the P V GEMM of the previous step.
#include "attention/sm90_attention.cuh"

using namespace kiln;

constexpr int kWarpgroupsHeadDim64 = 3;  // tune: 2 3
constexpr int kConsumerWarpgroups = HEAD_DIM == 64 ? kWarpgroupsHeadDim64 : 2;

struct QTiles {
  HeadTile q;

  static constexpr u32 kTransactionBytes = sizeof(HeadTile);

  void tma_load(const Sm90AttentionArgs& args, SeqTileCoord seq_tile_coord, MBarrier& full_barrier) {
    q.tma_load(args.qkv, seq_tile_coord, QkvComponent::q, full_barrier);
  }
};

using Kernel = PersistentAttentionKernel<OuterLoop::queries, QTiles, KvTiles, kConsumerWarpgroups, 1,
                                         TmaStorePipeline<kHeadDimTileCount, true>>;

/// Online softmax with the conditional rescaling of FlashAttention (Dao et al.). `row_max` need not be the exact
/// maximum, only close enough to prevent overflow. It is updated only when some score of the warp exceeds it by more
/// than kRescaleThreshold, so most steps skip the rescaling of `row_sum` and of the output accumulator.
struct OnlineSoftmax {
  static constexpr float kRescaleThreshold = 8;  // in log2 units, like row_max

  float softmax_scale_log2;
  FloatVector<2> row_max{-kInfinity, -kInfinity};
  FloatVector<2> row_sum, rescale_factor;
  bool needs_rescale = false;

  /// Replaces `scores` with unnormalized probabilities. If it sets `needs_rescale`, the caller must multiply the output
  /// accumulator by `rescale_factor`.
  __forceinline__ void exponentiate_scores(AccumFragment& scores) {
    FloatVector<2> tile_max{scores(0, 0), scores(1, 0)};
    scores.for_each([&](float score, int r, int) { tile_max[r] = fmaxf(tile_max[r], score); });
    needs_rescale = __any_sync(0xffffffffU, fmaxf(tile_max[0] * softmax_scale_log2 - row_max[0],
                                                  tile_max[1] * softmax_scale_log2 - row_max[1]) > kRescaleThreshold);
    if (needs_rescale) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float new_row_max = fmaxf(row_max[r], warp_reduce<4>(tile_max[r], MaxOp{}) * softmax_scale_log2);
        rescale_factor[r] = fast_exp2(row_max[r] - new_row_max);
        row_sum[r] *= rescale_factor[r];
        row_max[r] = new_row_max;
      }
    }
    scores.for_each([&](float& score, int r, int) {
      score = fast_exp2(fmaf(score, softmax_scale_log2, -row_max[r]));
      row_sum[r] += score;
    });
  }
};

__forceinline__ void compute_attention_tile(const Kernel::ConsumerTask& task, const Sm90AttentionArgs& args,
                                            const DropoutMask& dropout_mask) {
  // Prologue: copy Q to registers.
  Bf16Fragment q[kHeadDimTileCount];
  task.get_resident_tiles().q.load_fragments(q, task.warp);
  const u32 dropout_row_seeds[] = {
      dropout_mask.get_row_seed(task.seq_tile_coord.get_row_index(task.get_row_in_tile(0))),
      dropout_mask.get_row_seed(task.seq_tile_coord.get_row_index(task.get_row_in_tile(1)))};
  const int row_bounds[] = {task.get_bound(args.bounds, 0), task.get_bound(args.bounds, 1)};
  OnlineSoftmax softmax{.softmax_scale_log2 = args.scale * kLog2E};
  AccumFragment acc_s;
  const auto compute_probabilities = [&](int step) {
    apply_bounds_mask<OuterLoop::queries>(acc_s, row_bounds, task.get_streamed_position(step));
    softmax.exponentiate_scores(acc_s);
    if constexpr (HAS_DROPOUT) {
      acc_s.for_each([&](float& probability, int r, int c) {
        probability *= dropout_mask.get_scale(dropout_row_seeds[r],
                                              task.get_streamed_position(step) + AccumFragment::get_column(c));
      });
    }
  };

  // Step 0: S = Q K^T and softmax for the diagonal tile, the only one that needs the causal mask.
  const HeadTile& diagonal_k = task.wait_for_streamed_tiles(0).k;
  warpgroup_arrive(acc_s);
  issue_score_gemm(acc_s, q, diagonal_k);
  warpgroup_wait<0>(acc_s);
  task.release_resident_tiles();
  apply_causal_mask<OuterLoop::queries>(acc_s, task.warp);
  compute_probabilities(0);
  Bf16Fragment p = acc_s.to_fragment_a();

  // Mainloop: issue S = Q K^T for this step and O += P V for the previous one, then compute the softmax of S.
  OutputAccumulator acc_o;
  if (task.step_count > 1) task.wait_for_streamed_tiles(1);
#pragma unroll 1
  for (int step = 1; step < task.step_count; ++step) {
    warpgroup_arrive(acc_s, acc_o);
    issue_score_gemm(acc_s, q, task.get_streamed_tiles(step).k);
    issue_wgmma<BLayout::n_major>(acc_o, p, task.get_streamed_tiles(step - 1).v.subtiles);
    warpgroup_commit_batch();
    warpgroup_wait<1>(acc_s);
    compute_probabilities(step);
    // Waiting for the next tile here prevents ptxas from hoisting the warpgroup_wait below above the softmax.
    if (step + 1 < task.step_count) task.wait_for_streamed_tiles(step + 1);
    warpgroup_wait<0>(acc_o);
    task.release_streamed_tiles(step - 1);
    if (softmax.needs_rescale) acc_o.for_each([&](float& value, int r, int) { value *= softmax.rescale_factor[r]; });
    p = acc_s.to_fragment_a();
  }
  // O += P V for the last step.
  warpgroup_arrive(acc_o);
  issue_wgmma<BLayout::n_major>(acc_o, p, task.get_streamed_tiles(task.step_count - 1).v.subtiles);
  warpgroup_commit_batch();

  // Epilogue: store LSE while that GEMM runs, then normalize and store O.
  FloatVector<2> inv_row_sum;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total_row_sum = warp_reduce<4>(softmax.row_sum[r]);
    inv_row_sum[r] = __fdividef(1, total_row_sum);
    if (get_lane_id() % 4 == 0 && task.seq_tile_coord.is_within_seq_len(task.get_row_in_tile(r))) {
      args.lse[task.seq_tile_coord.get_row_index(task.get_row_in_tile(r))] =
          softmax.row_max[r] * (1 / kLog2E) + __logf(total_row_sum);
    }
  }
  warpgroup_wait<0>(acc_o);
  task.release_streamed_tiles(task.step_count - 1);
  acc_o.for_each([&](float& value, int r, int) { value *= inv_row_sum[r]; });
#pragma unroll
  for (int subtile = 0; subtile < kHeadDimTileCount; ++subtile) task.store_subtile(acc_o, subtile, QkvComponent::q);
}

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, 1)
    sm90_attention_forward(const __grid_constant__ Sm90AttentionArgs args) {
  Kernel::run(args, args.out, [&](const Kernel::ConsumerTask& task) {
    compute_attention_tile(task, args, make_attention_dropout_mask(args.dropout));
  });
}
