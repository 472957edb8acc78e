// Causal attention backward pass for Q on CUDA cores (SIMT), one key at a time:
//   P = exp(scale * Q K^T - LSE),          delta = rowsum(dO * O)
//   dS = P * (dropout(dO V^T) - delta),    dQ = scale * dS K
//
// Shapes and constants are those of sm80_attention_backward_dq.cu, for any HEAD_DIM. Each block computes kBlockRows
// queries of one head, with kLanesPerRow lanes per query.
#include "abi/attention.h"
#include "attention/simt_attention.cuh"

using namespace kiln;

using Block = AttentionBlock<kBlockRows, OuterLoop::queries>;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = Block::kBlockCount, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) simt_attention_backward_dq(const AttentionBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  // Prologue: load Q, dO and LSE, and store delta for the dK/dV kernel.
  const Block block;
  const int query = block.first_position + threadIdx.x / kLanesPerRow;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);
  const u32 dropout_row_seed = dropout_mask.get_row_seed(block.get_row_index(query));
  const RowFragment q = RowFragment::load_from_gmem<kQkvStride>(args.qkv + block.get_q_offset(), query);
  const RowFragment d_out = RowFragment::load_from_gmem<kOutStride>(args.d_out + block.get_out_offset(), query);
  const float delta =
      d_out.compute_dot(RowFragment::load_from_gmem<kOutStride>(args.out + block.get_out_offset(), query));
  const float lse = args.lse[block.get_row_index(minimum(query, SEQ_LEN - 1))];
  if (threadIdx.x % kLanesPerRow == 0 && query < SEQ_LEN) args.delta[block.get_row_index(query)] = delta;

  // Mainloop over keys.
  const int first_key = block.get_bound(args.bounds, query);
  RowFragment d_q;
  const auto accumulate_key = [&](int key, const RowFragment& k, const RowFragment& v) {
    const float p = __expf(q.compute_dot(k) * args.scale - lse);
    const float d_p = d_out.compute_dot(v) * (HAS_DROPOUT ? dropout_mask.get_scale(dropout_row_seed, key) : 1);
    if (key <= query && key >= first_key) d_q.add_scaled(p * (d_p - delta), k);
  };
  const int key_end = minimum(block.first_position + kBlockRows, SEQ_LEN);
  for_each_row_pair<kQkvStride, kQkvStride>(args.qkv + block.get_k_offset(), args.qkv + block.get_v_offset(),
                                            block.get_block_bound(args.bounds), key_end, accumulate_key);
  // Epilogue: scale and store dQ.
  d_q.store_to_gmem<kQkvStride>(args.d_qkv + block.get_q_offset(), query, args.scale);
}
