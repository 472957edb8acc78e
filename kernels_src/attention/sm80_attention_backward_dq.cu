// Causal attention backward pass for Q with mma.sync (sm_80 and later):
//   P = exp(scale * Q K^T - LSE),          delta = rowsum(dO * O)
//   dS = P * (dropout(dO V^T) - delta),    dQ = scale * dS K
//
// Shapes (row-major): qkv and d_qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]; out and d_out [BATCH_SIZE, SEQ_LEN,
// NUM_HEADS, HEAD_DIM]; lse and delta [BATCH_SIZE, NUM_HEADS, SEQ_LEN].
// Constants: see AttentionBackwardArgs.
//
// Each block computes kBlockM queries of one head and iterates over K and V in tiles of kBlockN keys. It also writes
// delta for sm80_attention_backward_dkdv.cu. Recomputing P in both kernels is cheaper than a deterministic reduction of
// dQ across blocks.
#include "abi/attention.h"
#include "attention/sm80_attention.cuh"

using namespace kiln;

constexpr int kWarps = 4;                  // tune: 2 4 8
constexpr int kMaxSubtileN = 32;           // tune: 16 32
constexpr int kWarpRowsSmallHeadDim = 32;  // tune: 16 32
constexpr int kWarpRows = kIsBf16SmallHeadDim ? kWarpRowsSmallHeadDim : 16;
constexpr int kBlockN = kBackwardTileRows;
constexpr int kSubtileN = minimum(kMaxSubtileN, kBlockN);
constexpr int kThreads = 32 * minimum(kWarps, kMaxWarps);
constexpr int kBlockM = kThreads / 32 * kWarpRows;
using Block = AttentionBlock<kBlockM, OuterLoop::queries>;
using ScoreAccumulator = MmaAccumulator<kWarpRows, kSubtileN>;

struct SharedStorage {
  HeadSmemRow queries[kBlockM];
  HeadSmemRow d_out[kBlockM];
  KvStages<kBlockN> kv;
};

extern "C" __device__ const LaunchConfig launch_config{.block_count = Block::kBlockCount,
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = sizeof(SharedStorage),
                                                       .use_pdl = true};

/// Dot product of two HEAD_DIM-element rows, computed cooperatively by the 4 lanes of a quad.
inline float compute_quad_dot(const Element* a, const Element* b) {
  float sum = 0;
#pragma unroll
  for (int base = 0; base < HEAD_DIM; base += 32) {
    const int column = base + get_lane_id() % 4 * 8;
    if (HEAD_DIM % 32 != 0 && column >= HEAD_DIM) break;
    const auto x = load_elements<8>(a + column), y = load_elements<8>(b + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += x[i] * y[i];
  }
  return warp_reduce<4>(sum);
}

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    sm80_attention_backward_dq(const AttentionBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  auto& smem = get_dynamic_smem<SharedStorage>();
  const Block block;
  const int warp_row = threadIdx.x / 32 * kWarpRows;
  const int first_query = block.first_position + warp_row;
  const int n_block_min = block.get_block_bound(args.bounds) / kBlockN;
  const int n_block_max = ceil_div(minimum(block.first_position + kBlockM, SEQ_LEN), kBlockN);
  const float softmax_scale_log2 = args.scale * kLog2E;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);

  // Prologue: load Q, dO and the first K and V tiles.
  load_tile_async<kThreads, kQkvStride>(smem.queries, args.qkv + block.get_q_offset(), block.first_position);
  load_tile_async<kThreads, kOutStride>(smem.d_out, args.d_out + block.get_out_offset(), block.first_position);
  smem.kv.load_async<kThreads>(n_block_min, args.qkv, block);

  // While the loads are in flight, read LSE, and compute and store delta.
  FloatVector<ScoreAccumulator::kRowsPerThread> lse_log2, delta;
  u32 dropout_row_seeds[ScoreAccumulator::kRowsPerThread];
  int row_bounds[ScoreAccumulator::kRowsPerThread];
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r) {
    const int query = minimum(first_query + ScoreAccumulator::get_row(r), SEQ_LEN - 1);
    const i64 offset = block.get_out_offset() + static_cast<i64>(query) * kOutStride;
    lse_log2[r] = args.lse[block.get_row_index(query)] * kLog2E;
    delta[r] = compute_quad_dot(args.out + offset, args.d_out + offset);
    dropout_row_seeds[r] = dropout_mask.get_row_seed(block.get_row_index(query));
    row_bounds[r] = block.get_bound(args.bounds, query);
  }
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r) {
    const int query = first_query + ScoreAccumulator::get_row(r);
    if (get_lane_id() % 4 == 0 && query < SEQ_LEN) args.delta[block.get_row_index(query)] = delta[r];
  }
  cp_async_wait_all();
  __syncthreads();  // the Q and dO tiles are visible to all warps
  HeadOperandA<kWarpRows> q, d_out;
  q.load_from_smem(smem.queries + warp_row);
  d_out.load_from_smem(smem.d_out + warp_row);

  // Mainloop over K and V tiles, each processed in subtiles of kSubtileN keys.
  MmaAccumulator<kWarpRows, HEAD_DIM> d_q;
  for (int n_block = n_block_min; n_block < n_block_max; ++n_block) {
    cp_async_wait_all();
    __syncthreads();  // tile n_block is visible to all warps, and none still reads the stage that is loaded next
    if (n_block + 1 < n_block_max) smem.kv.load_async<kThreads>(n_block + 1, args.qkv, block);
#pragma unroll
    for (int subtile_offset = 0; subtile_offset < kBlockN; subtile_offset += kSubtileN) {
      const int first_key = n_block * kBlockN + subtile_offset;
      if (first_key >= first_query + kWarpRows) break;
      const HeadSmemRow* const keys = smem.kv.keys[n_block % 2] + subtile_offset;

      // S = Q K^T, masked, and dP = dO V^T.
      ScoreAccumulator scores, d_p;
      scores.accumulate_mma_transposed(q, keys);
      apply_causal_mask(scores, first_query, first_key);
      apply_bounds_mask<OuterLoop::queries>(scores, row_bounds, first_key);
      d_p.accumulate_mma_transposed(d_out, smem.kv.values[n_block % 2] + subtile_offset);
      // Overwrite S with dS, then dQ += dS K.
      scores.for_each([&](float& score, int r, int c) {
        if constexpr (HAS_DROPOUT)
          d_p(r, c) *= dropout_mask.get_scale(dropout_row_seeds[r], first_key + ScoreAccumulator::get_column(c));
        score = fast_exp2(fmaf(score, softmax_scale_log2, -lse_log2[r])) * (d_p(r, c) - delta[r]);
      });
      d_q.accumulate_mma(scores.to_fragment_a(), keys);
    }
  }

  // Epilogue: scale and store dQ.
  d_q.for_each([&](float& value, int, int) { value *= args.scale; });
  store_warp_tile<kQkvStride>(args.d_qkv + block.get_q_offset(), first_query, d_q, smem.queries + warp_row);
}
