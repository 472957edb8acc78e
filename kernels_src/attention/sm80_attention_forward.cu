// Causal attention forward pass with mma.sync (sm_80 and later), using the FlashAttention-2 algorithm (Dao):
//   S = scale * Q K^T,   O = dropout(softmax(S)) V,   LSE = logsumexp(S) per row
//
// Shapes (row-major): qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]; out [BATCH_SIZE, SEQ_LEN, NUM_HEADS,
// HEAD_DIM]; lse [BATCH_SIZE, NUM_HEADS, SEQ_LEN]. HEAD_DIM is a multiple of 16, at most 128.
// Constants: see AttentionArgs.
//
// Each block computes kBlockM queries of one head and iterates over K and V in tiles of kBlockN keys. A warp keeps the
// output of its kWarpRows queries in registers, and rescales it as the running row maximum increases (online softmax),
// so the SEQ_LEN x SEQ_LEN score matrix is never materialized.
#include "abi/attention.h"
#include "attention/sm80_attention.cuh"

using namespace kiln;

constexpr int kWarps = 4;                                                    // tune: 2 4 8
constexpr int kBlockNBf16 = 64;                                              // tune: 32 64 128
constexpr int kWarpRowsSmallHeadDim = 32;                                    // tune: 16 32
constexpr int kWarpRows = kIsBf16SmallHeadDim ? kWarpRowsSmallHeadDim : 16;  // more rows increase reuse of K and V
constexpr int kBlockN = kBlockNBf16 * 2 / sizeof(Element);
constexpr int kThreads = 32 * minimum(kWarps, kMaxWarps);
constexpr int kBlockM = kThreads / 32 * kWarpRows;
constexpr float kInitialRowMax = -0x1p100F;  // finite, because a query's first tiles may be fully masked
using Block = AttentionBlock<kBlockM, OuterLoop::queries>;
using ScoreAccumulator = MmaAccumulator<kWarpRows, kBlockN>;

struct SharedStorage {
  HeadSmemRow queries[kBlockM];
  KvStages<kBlockN> kv;
};

extern "C" __device__ const LaunchConfig launch_config{.block_count = Block::kBlockCount,
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = sizeof(SharedStorage),
                                                       .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    sm80_attention_forward(const AttentionArgs args) {
  pdl_wait_and_launch_dependents();
  auto& smem = get_dynamic_smem<SharedStorage>();
  const Block block;
  HeadSmemRow* const warp_rows = smem.queries + threadIdx.x / 32 * kWarpRows;
  const int first_query = block.first_position + threadIdx.x / 32 * kWarpRows;
  const int n_block_min = block.get_block_bound(args.bounds) / kBlockN;
  const int n_block_max = ceil_div(minimum(block.first_position + kBlockM, SEQ_LEN), kBlockN);
  const float softmax_scale_log2 = args.scale * kLog2E;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);

  // Prologue: load Q and the first K and V tiles, and initialize the softmax state.
  load_tile_async<kThreads, kQkvStride>(smem.queries, args.qkv + block.get_q_offset(), block.first_position);
  smem.kv.load_async<kThreads>(n_block_min, args.qkv, block);

  HeadOperandA<kWarpRows> q;
  MmaAccumulator<kWarpRows, HEAD_DIM> acc_o;
  FloatVector<ScoreAccumulator::kRowsPerThread> row_max, row_sum;
  u32 dropout_row_seeds[ScoreAccumulator::kRowsPerThread];
  int row_bounds[ScoreAccumulator::kRowsPerThread];
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r) {
    row_max[r] = kInitialRowMax;
    row_bounds[r] = block.get_bound(args.bounds, first_query + ScoreAccumulator::get_row(r));
    dropout_row_seeds[r] = dropout_mask.get_row_seed(block.get_row_index(first_query + ScoreAccumulator::get_row(r)));
  }
  cp_async_wait_all();
  __syncthreads();  // the Q tile is visible to all warps
  q.load_from_smem(warp_rows);

  // Mainloop over K and V tiles.
  for (int n_block = n_block_min; n_block < n_block_max; ++n_block) {
    cp_async_wait_all();
    __syncthreads();  // tile n_block is visible to all warps, and none still reads the stage that is loaded next
    if (n_block + 1 < n_block_max) smem.kv.load_async<kThreads>(n_block + 1, args.qkv, block);
    const int first_key = n_block * kBlockN;
    if (first_key >= first_query + kWarpRows) continue;

    // S = Q K^T, masked.
    ScoreAccumulator acc_s;
    acc_s.accumulate_mma_transposed(q, smem.kv.keys[n_block % 2]);
    apply_causal_mask(acc_s, first_query, first_key);
    apply_bounds_mask<OuterLoop::queries>(acc_s, row_bounds, first_key);

    // Online softmax: update the row maximum, rescale the row sum and O, and exponentiate S into P.
    FloatVector<ScoreAccumulator::kRowsPerThread> new_row_max = row_max, rescale_factor;
    acc_s.for_each([&](float score, int r, int) { new_row_max[r] = fmaxf(new_row_max[r], score); });
#pragma unroll
    for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r) {
      new_row_max[r] = warp_reduce<4>(new_row_max[r], MaxOp{});
      rescale_factor[r] = fast_exp2((row_max[r] - new_row_max[r]) * softmax_scale_log2);
      row_sum[r] *= rescale_factor[r];
    }
    row_max = new_row_max;
    acc_o.for_each([&](float& value, int r, int) { value *= rescale_factor[r]; });
    acc_s.for_each([&](float& score, int r, int c) {
      score = fast_exp2(fmaf(score, softmax_scale_log2, -row_max[r] * softmax_scale_log2));
      row_sum[r] += score;
      if constexpr (HAS_DROPOUT)
        score *= dropout_mask.get_scale(dropout_row_seeds[r], first_key + ScoreAccumulator::get_column(c));
    });
    // O += P V.
    acc_o.accumulate_mma(acc_s.to_fragment_a(), smem.kv.values[n_block % 2]);
  }

  // Epilogue: normalize O by the row sum, and store LSE and O.
  FloatVector<ScoreAccumulator::kRowsPerThread> inv_row_sum;
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r) {
    const float total_row_sum = warp_reduce<4>(row_sum[r]);
    const int query = first_query + ScoreAccumulator::get_row(r);
    inv_row_sum[r] = __fdividef(1, total_row_sum);
    if (get_lane_id() % 4 == 0 && query < SEQ_LEN)
      args.lse[block.get_row_index(query)] = row_max[r] * args.scale + __logf(total_row_sum);
  }
  acc_o.for_each([&](float& value, int r, int) { value *= inv_row_sum[r]; });
  store_warp_tile<kOutStride>(args.out + block.get_out_offset(), first_query, acc_o, warp_rows);
}
