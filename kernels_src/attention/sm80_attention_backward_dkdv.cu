// Causal attention backward pass for K and V with mma.sync (sm_80 and later). It runs after
// sm80_attention_backward_dq.cu, which writes delta:
//   P = exp(scale * Q K^T - LSE),   dS = P * (dropout(dO V^T) - delta)
//   dV = dropout(P)^T dO,           dK = scale * dS^T Q
//
// Shapes (row-major): qkv and d_qkv [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]; d_out [BATCH_SIZE, SEQ_LEN,
// NUM_HEADS, HEAD_DIM]; lse and delta [BATCH_SIZE, NUM_HEADS, SEQ_LEN].
// Constants: see AttentionBackwardArgs.
//
// Each block computes kBlockN keys of one head and iterates over the queries that attend to them, in tiles of kBlockM.
// Scores are computed transposed (rows are keys), so P^T and dS^T are already operand A of the dV and dK GEMMs.
#include "abi/attention.h"
#include "attention/sm80_attention.cuh"

using namespace kiln;

constexpr int kWarps = 4;                  // tune: 2 4 8
constexpr int kSubtileMBf16 = 16;          // tune: 16 32
constexpr int kWarpRowsSmallHeadDim = 32;  // tune: 16 32
constexpr int kWarpRows = kIsBf16SmallHeadDim && !HAS_DROPOUT && !HAS_ATTENTION_BOUNDS ? kWarpRowsSmallHeadDim : 16;
constexpr int kBlockM = kBackwardTileRows;
constexpr int kSubtileM = sizeof(Element) == 2 ? kSubtileMBf16 : kBlockM;  // fp32 rereads K from smem for each subtile
constexpr int kThreads = 32 * minimum(kWarps, kMaxWarps);
constexpr int kBlockN = kThreads / 32 * kWarpRows;
using Block = AttentionBlock<kBlockN, OuterLoop::keys>;
using ScoreAccumulator = MmaAccumulator<kWarpRows, kSubtileM>;

struct QueryTile {
  HeadSmemRow queries[kBlockM];
  HeadSmemRow d_out[kBlockM];
  float lse[kBlockM];
  float delta[kBlockM];

  /// Queries at or beyond SEQ_LEN are zero-filled and so contribute nothing to the gradients.
  __forceinline__ void load_async(int first_query, const AttentionBackwardArgs& args, const Block& block) {
    load_tile_async<kThreads, kQkvStride>(queries, args.qkv + block.get_q_offset(), first_query);
    load_tile_async<kThreads, kOutStride>(d_out, args.d_out + block.get_out_offset(), first_query);
    static_assert(kThreads >= kBlockM);
    if (threadIdx.x < kBlockM) {
      const bool in_bounds = SEQ_LEN % kBlockM == 0 || first_query + threadIdx.x < SEQ_LEN;
      const i64 row = block.get_row_index(in_bounds ? first_query + threadIdx.x : 0);
      cp_async<4>(lse + threadIdx.x, args.lse + row, in_bounds);
      cp_async<4>(delta + threadIdx.x, args.delta + row, in_bounds);
    }
  }
};

struct SharedStorage {
  HeadSmemRow keys[kBlockN];
  HeadSmemRow values[kBlockN];
  QueryTile stages[2];
};

extern "C" __device__ const LaunchConfig launch_config{.block_count = Block::kBlockCount,
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = sizeof(SharedStorage),
                                                       .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm)
    sm80_attention_backward_dkdv(const AttentionBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  auto& smem = get_dynamic_smem<SharedStorage>();
  const Block block;
  const int warp_row = threadIdx.x / 32 * kWarpRows;
  const int first_key = block.first_position + warp_row;
  const int m_block_min = block.first_position / kBlockM;
  const int m_block_max = block.get_block_bound(args.bounds) / kBlockM + 1;
  const float softmax_scale_log2 = args.scale * kLog2E;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);

  // Prologue: load K, V and the first query tile.
  load_tile_async<kThreads, kQkvStride>(smem.keys, args.qkv + block.get_k_offset(), block.first_position);
  load_tile_async<kThreads, kQkvStride>(smem.values, args.qkv + block.get_v_offset(), block.first_position);
  smem.stages[m_block_min % 2].load_async(m_block_min * kBlockM, args, block);
  cp_async_wait_all();
  __syncthreads();  // the K and V tiles are visible to all warps
  HeadOperandA<kWarpRows> k, v;
  k.load_from_smem(smem.keys + warp_row);

  int row_bounds[ScoreAccumulator::kRowsPerThread];
#pragma unroll
  for (int r = 0; r < ScoreAccumulator::kRowsPerThread; ++r)
    row_bounds[r] = block.get_bound(args.bounds, first_key + ScoreAccumulator::get_row(r));

  // Mainloop over query tiles, each processed in subtiles of kSubtileM queries.
  MmaAccumulator<kWarpRows, HEAD_DIM> d_k, d_v;
  for (int m_block = m_block_min; m_block < m_block_max; ++m_block) {
    cp_async_wait_all();
    __syncthreads();  // tile m_block is visible to all warps, and none still reads the stage that is loaded next
    if (m_block + 1 < m_block_max) smem.stages[(m_block + 1) % 2].load_async((m_block + 1) * kBlockM, args, block);
    const QueryTile& stage = smem.stages[m_block % 2];
#pragma unroll
    for (int subtile_offset = 0; subtile_offset < kBlockM; subtile_offset += kSubtileM) {
      const int first_query = m_block * kBlockM + subtile_offset;
      if (first_query + kSubtileM <= first_key) continue;

      // S^T = K Q^T, masked.
      ScoreAccumulator p, d_scores;
      p.accumulate_mma_transposed(k, stage.queries + subtile_offset);
      if (first_query < first_key + kWarpRows - 1) {
        p.for_each([&](float& score, int r, int c) {
          if (first_key + ScoreAccumulator::get_row(r) > first_query + ScoreAccumulator::get_column(c))
            score = -kInfinity;
        });
      }
      apply_bounds_mask<OuterLoop::keys>(p, row_bounds, first_query);
      // dP^T = V dO^T.
      v.load_from_smem(smem.values + warp_row);  // reloaded for each subtile to reduce register pressure
      d_scores.accumulate_mma_transposed(v, stage.d_out + subtile_offset);
      // Recompute P^T and compute dS^T.
      p.for_each([&](float& value, int r, int c) {
        const int query_in_tile = subtile_offset + ScoreAccumulator::get_column(c);
        const u32 dropout_row_seed = dropout_mask.get_row_seed(block.get_row_index(m_block * kBlockM + query_in_tile));
        const float dropout_scale =
            HAS_DROPOUT ? dropout_mask.get_scale(dropout_row_seed, first_key + ScoreAccumulator::get_row(r)) : 1;
        value = fast_exp2(fmaf(value, softmax_scale_log2, -stage.lse[query_in_tile] * kLog2E));
        d_scores(r, c) = value * (d_scores(r, c) * dropout_scale - stage.delta[query_in_tile]);
        value *= dropout_scale;
      });
      // dV += dropout(P)^T dO, dK += dS^T Q.
      d_v.accumulate_mma(p.to_fragment_a(), stage.d_out + subtile_offset);
      d_k.accumulate_mma(d_scores.to_fragment_a(), stage.queries + subtile_offset);
    }
  }

  // Epilogue: scale dK, and store dK and dV.
  d_k.for_each([&](float& value, int, int) { value *= args.scale; });
  store_warp_tile<kQkvStride>(args.d_qkv + block.get_k_offset(), first_key, d_k, smem.keys + warp_row);
  store_warp_tile<kQkvStride>(args.d_qkv + block.get_v_offset(), first_key, d_v, smem.values + warp_row);
}
