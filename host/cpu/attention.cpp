// CPU attention. Each thread processes one head at a time, in blocks of kQueryBlockSize queries, with OpenBLAS GEMMs.
#include "cpu/blas.hpp"
#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

constexpr i64 kQueryBlockSize = 64;

/// Returns the [seq_len, head_dim] view of one head. In a packed QKV tensor, `qkv_index` is 0 for Q, 1 for K, 2 for V.
MatrixView get_head_view(const Attention& op, const BufferTable& memory, const Tensor& tensor, i64 head_index,
                         i64 qkv_index = 0) {
  return {memory.get_pointer(tensor) + op.get_head_offset(tensor, head_index) + qkv_index * op.out.column_count,
          tensor.column_count};
}

struct QkvViews {
  MatrixView q, k, v;

  QkvViews(const Attention& op, const BufferTable& memory, const Tensor& qkv, i64 head_index)
      : q(get_head_view(op, memory, qkv, head_index, 0)),
        k(get_head_view(op, memory, qkv, head_index, 1)),
        v(get_head_view(op, memory, qkv, head_index, 2)) {}
};

/// Replaces row[key] with exp(row[key] - shift) for key in [key_begin, key_end), and zeroes the rest of [0, key_count).
void exponentiate_scores(float* row, i64 key_begin, i64 key_end, i64 key_count, float shift) {
  const i64 padded_end = std::min(round_up(key_end, 16), key_count);
  simd_for(padded_end,
           [=](i64 key) { row[key] = exp_clamped(key >= key_begin && key < key_end ? row[key] - shift : 0); });
  std::fill(row, row + key_begin, 0.0F);
  std::fill(row + key_end, row + key_count, 0.0F);
}

}  // namespace

void run_simd(const Attention& op, const BufferTable& memory) {
  const i64 seq_len = op.get_seq_len();
  const DropoutMask mask = op.make_dropout_mask(memory);
  parallel_for(op.lse.row_count, [&](i64 head_index) {
    const QkvViews head(op, memory, op.qkv, head_index);
    const MatrixView out = get_head_view(op, memory, op.out, head_index);
    std::vector<float> buffer(kQueryBlockSize * seq_len);
    for (i64 query_begin = 0; query_begin < seq_len; query_begin += kQueryBlockSize) {
      const i64 query_count = std::min(kQueryBlockSize, seq_len - query_begin);
      const i64 key_count = query_begin + query_count;
      const MatrixView p{buffer.data(), key_count};
      sgemm(p, head.q.get_submatrix(query_begin), head.k.transpose(), {query_count, key_count, op.get_head_dim()},
            false, op.scale);
      for (i64 i = 0; i < query_count; ++i) {
        float* row = p[i];
        const i64 key_begin = op.get_first_key(memory, head_index, query_begin + i);
        const float row_max = simd_max(row + key_begin, query_begin + i + 1 - key_begin);
        exponentiate_scores(row, key_begin, query_begin + i + 1, key_count, row_max);
        const float row_sum = simd_sum(key_count, [=](i64 key) { return row[key]; });
        simd_for(key_count, [=, inv_row_sum = 1 / row_sum](i64 key) { row[key] *= inv_row_sum; });
        if (op.dropout) apply_dropout(row, key_count, mask, head_index * seq_len + query_begin + i);
        memory.get_pointer(op.lse)[head_index * seq_len + query_begin + i] = row_max + std::log(row_sum);
      }
      sgemm(out.get_submatrix(query_begin), p, head.v, {query_count, op.get_head_dim(), key_count}, false);
    }
  });
}

void run_simd(const AttentionBackward& op, const BufferTable& memory) {
  const Attention& forward = op.forward;
  const i64 seq_len = forward.get_seq_len();
  const i64 head_dim = forward.get_head_dim();
  const DropoutMask mask = forward.make_dropout_mask(memory);
  parallel_for(forward.lse.row_count, [&](i64 head_index) {
    const QkvViews head(forward, memory, forward.qkv, head_index);
    const QkvViews d_head(forward, memory, op.d_qkv, head_index);
    const MatrixView out = get_head_view(forward, memory, forward.out, head_index);
    const MatrixView d_out = get_head_view(forward, memory, op.d_out, head_index);
    std::vector<float> buffer(2 * kQueryBlockSize * seq_len);
    // Iterate over the query blocks in reverse. The last block covers every key, so it initializes all of dK and dV,
    // and the other blocks accumulate into them.
    for (i64 query_begin = (seq_len - 1) / kQueryBlockSize * kQueryBlockSize; query_begin >= 0;
         query_begin -= kQueryBlockSize) {
      const i64 query_count = std::min(kQueryBlockSize, seq_len - query_begin);
      const i64 key_count = query_begin + query_count;
      const MatrixView p{buffer.data(), key_count};
      const MatrixView d_scores = p.get_submatrix(query_count);
      sgemm(p, head.q.get_submatrix(query_begin), head.k.transpose(), {query_count, key_count, head_dim}, false,
            forward.scale);
      sgemm(d_scores, d_out.get_submatrix(query_begin), head.v.transpose(), {query_count, key_count, head_dim}, false);
      for (i64 i = 0; i < query_count; ++i) {
        const i64 row = head_index * seq_len + query_begin + i;
        const float delta =
            simd_sum(head_dim, [a = out[query_begin + i], b = d_out[query_begin + i]](i64 c) { return a[c] * b[c]; });
        exponentiate_scores(p[i], forward.get_first_key(memory, head_index, query_begin + i), query_begin + i + 1,
                            key_count, memory.get_pointer(forward.lse)[row]);
        if (forward.dropout) apply_dropout(d_scores[i], key_count, mask, row);
        simd_for(key_count, [delta, d = d_scores[i], probabilities = p[i]](i64 key) {
          d[key] = probabilities[key] * (d[key] - delta);
        });
        if (forward.dropout) apply_dropout(p[i], key_count, mask, row);
      }
      sgemm(d_head.q.get_submatrix(query_begin), d_scores, head.k, {query_count, head_dim, key_count}, false,
            forward.scale);
      sgemm(d_head.k, d_scores.transpose(), head.q.get_submatrix(query_begin), {key_count, head_dim, query_count},
            key_count < seq_len, forward.scale);
      sgemm(d_head.v, p.transpose(), d_out.get_submatrix(query_begin), {key_count, head_dim, query_count},
            key_count < seq_len);
    }
  });
  op.qk_norm_rope.run_backward(memory, forward.qkv, op.d_qkv, forward.num_heads, seq_len);
  const auto load_gradient = [d_qkv = memory.get_pointer(op.d_qkv)](i64 offset) { return d_qkv[offset]; };
  sum_columns(op.d_qkv, load_gradient, memory.get_pointer(op.d_bias), op.accumulate_bias);
}

}  // namespace kiln::cpu
