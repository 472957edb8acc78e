// Causal attention forward pass on CUDA cores (SIMT), with an online softmax that processes one key at a time:
//   S = scale * Q K^T,   O = dropout(softmax(S)) V,   LSE = logsumexp(S) per row
//
// Shapes and constants are those of sm80_attention_forward.cu, for any HEAD_DIM. Each block computes kBlockRows queries
// of one head, with kLanesPerRow lanes per query.
#include "abi/attention.h"
#include "attention/simt_attention.cuh"

using namespace kiln;

using Block = AttentionBlock<kBlockRows, OuterLoop::queries>;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = Block::kBlockCount, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) simt_attention_forward(const AttentionArgs args) {
  pdl_wait_and_launch_dependents();
  // Prologue: load the query.
  const Block block;
  const int query = block.first_position + threadIdx.x / kLanesPerRow;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);
  const u32 dropout_row_seed = dropout_mask.get_row_seed(block.get_row_index(query));
  const RowFragment q = RowFragment::load_from_gmem<kQkvStride>(args.qkv + block.get_q_offset(), query);
  const int first_key = block.get_bound(args.bounds, query);

  // Mainloop over keys.
  RowFragment acc_o;
  float row_max = -kInfinity;
  float row_sum = 0;
  const auto accumulate_key = [&](int key, const RowFragment& k, const RowFragment& v) {
    const float score = q.compute_dot(k) * args.scale;
    if (key > query || key < first_key) return;
    if (score > row_max) {
      const float rescale_factor = __expf(row_max - score);
      row_max = score;
      row_sum *= rescale_factor;
#pragma unroll
      for (int i = 0; i < kElementsPerLane; ++i) acc_o[i] *= rescale_factor;
    }
    const float p = __expf(score - row_max);
    row_sum += p;
    acc_o.add_scaled(HAS_DROPOUT ? p * dropout_mask.get_scale(dropout_row_seed, key) : p, v);
  };
  const int key_end = minimum(block.first_position + kBlockRows, SEQ_LEN);
  for_each_row_pair<kQkvStride, kQkvStride>(args.qkv + block.get_k_offset(), args.qkv + block.get_v_offset(),
                                            block.get_block_bound(args.bounds), key_end, accumulate_key);

  // Epilogue: normalize O by the row sum, and store O and LSE.
  acc_o.store_to_gmem<kOutStride>(args.out + block.get_out_offset(), query, 1 / row_sum);
  if (threadIdx.x % kLanesPerRow == 0 && query < SEQ_LEN)
    args.lse[block.get_row_index(query)] = row_max + logf(row_sum);
}
