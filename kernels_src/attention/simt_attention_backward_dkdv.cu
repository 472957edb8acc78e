// Causal attention backward pass for K and V on CUDA cores (SIMT), one query at a time. It runs after
// simt_attention_backward_dq.cu, which writes delta:
//   P = exp(scale * Q K^T - LSE),   dS = P * (dropout(dO V^T) - delta)
//   dV = dropout(P)^T dO,           dK = scale * dS^T Q
//
// Shapes and constants are those of sm80_attention_backward_dkdv.cu, for any HEAD_DIM. Each block computes kBlockRows
// keys of one head, with kLanesPerRow lanes per key.
#include "abi/attention.h"
#include "attention/simt_attention.cuh"

using namespace kiln;

using Block = AttentionBlock<kBlockRows, OuterLoop::keys>;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = Block::kBlockCount, .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) simt_attention_backward_dkdv(const AttentionBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  // Prologue: load the key and the value.
  const Block block;
  const int key = block.first_position + threadIdx.x / kLanesPerRow;
  const DropoutMask dropout_mask = make_attention_dropout_mask(args.dropout);
  const RowFragment k = RowFragment::load_from_gmem<kQkvStride>(args.qkv + block.get_k_offset(), key);
  const RowFragment v = RowFragment::load_from_gmem<kQkvStride>(args.qkv + block.get_v_offset(), key);

  // Mainloop over queries.
  const int last_query = block.get_bound(args.bounds, key);
  RowFragment d_k, d_v;
  const auto accumulate_query = [&](int query, const RowFragment& q, const RowFragment& d_out) {
    const i64 row = block.get_row_index(query);
    const float dropout_scale = HAS_DROPOUT ? dropout_mask.get_scale(dropout_mask.get_row_seed(row), key) : 1;
    const float p = __expf(k.compute_dot(q) * args.scale - args.lse[row]);
    const float d_score = p * (v.compute_dot(d_out) * dropout_scale - args.delta[row]);
    if (key > query || query > last_query) return;
    d_v.add_scaled(p * dropout_scale, d_out);
    d_k.add_scaled(d_score, q);
  };
  const int query_end = block.get_block_bound(args.bounds) + 1;
  for_each_row_pair<kQkvStride, kOutStride>(args.qkv + block.get_q_offset(), args.d_out + block.get_out_offset(),
                                            block.first_position, query_end, accumulate_query);
  // Epilogue: scale dK, and store dK and dV.
  d_k.store_to_gmem<kQkvStride>(args.d_qkv + block.get_k_offset(), key, args.scale);
  d_v.store_to_gmem<kQkvStride>(args.d_qkv + block.get_v_offset(), key, 1);
}
