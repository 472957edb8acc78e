#include "ops/layers/attention.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/reduce.hpp"

namespace kiln {
namespace {

double dot(const float* a, const float* b, i64 size) { return std::inner_product(a, a + size, b, 0.0); }

void add_scaled(double* destination, double factor, const float* values, i64 size) {
  for (i64 i = 0; i < size; ++i) destination[i] += factor * values[i];
}

/// Addresses one head's queries, keys and values by position in a packed QKV tensor.
struct QkvHeadView {
  float* base;
  i64 hidden_size;

  QkvHeadView(const Attention& op, const BufferTable& memory, const Tensor& qkv, i64 batch_head_index)
      : base(memory.get_pointer(qkv) + op.get_head_offset(qkv, batch_head_index)), hidden_size(op.out.column_count) {}

  [[nodiscard]] float* get_query(i64 position) const { return base + 3 * hidden_size * position; }
  [[nodiscard]] float* get_key(i64 position) const { return get_query(position) + hidden_size; }
  [[nodiscard]] float* get_value(i64 position) const { return get_query(position) + 2 * hidden_size; }
};

}  // namespace

Operands Attention::get_operands() {
  return {{"qkv", &qkv, Access::read},
          {"bounds", &bounds, Access::read},
          {"state", &dropout.state, Access::read},
          {"out", &out, Access::write},
          {"lse", &lse, Access::write}};
}

void Attention::run_reference(const BufferTable& memory) const {
  const i64 head_dim = get_head_dim();
  const DropoutMask dropout_mask = make_dropout_mask(memory);
#pragma omp parallel for
  for (i64 batch_head_index = 0; batch_head_index < lse.row_count; ++batch_head_index) {
    const QkvHeadView head(*this, memory, qkv, batch_head_index);
    for (i64 query = 0; query < get_seq_len(); ++query) {
      std::vector<double> scores(query + 1, -INFINITY);
      for (i64 key = get_first_key(memory, batch_head_index, query); key <= query; ++key)
        scores[key] = scale * dot(head.get_query(query), head.get_key(key), head_dim);
      const double row_max = *std::max_element(scores.begin(), scores.end());
      double sum = 0;
      for (const double score : scores) sum += std::exp(score - row_max);

      const i64 row = batch_head_index * get_seq_len() + query;
      std::vector<double> out_row(head_dim);
      for (i64 key = 0; key <= query; ++key) {
        const double probability = std::exp(scores[key] - row_max) / sum;
        add_scaled(out_row.data(), probability * dropout_mask.get_scale(dropout_mask.get_row_seed(row), key),
                   head.get_value(key), head_dim);
      }
      store_sums(out_row, memory.get_pointer(out) + get_head_offset(out, batch_head_index) + query * out.column_count,
                 false);
      memory.get_pointer(lse)[row] = row_max + std::log(sum);
    }
  }
}

Operands AttentionBackward::get_operands() {
  Operands operands = forward.get_operands();
  for (Operand& operand : operands) operand.access = Access::read;
  operands.push_back({"inv_rms", &qk_norm_rope.inv_rms, Access::read});
  operands.push_back({"d_out", &d_out, Access::read});
  operands.push_back({"d_qkv", &d_qkv, Access::write});
  operands.push_back({"d_bias", &d_bias, get_output_access(accumulate_bias)});
  return operands;
}

void AttentionBackward::run_reference(const BufferTable& memory) const {
  const i64 head_dim = forward.get_head_dim();
  const i64 seq_len = forward.get_seq_len();
  const DropoutMask dropout_mask = forward.make_dropout_mask(memory);
#pragma omp parallel for
  for (i64 batch_head_index = 0; batch_head_index < forward.lse.row_count; ++batch_head_index) {
    const QkvHeadView head(forward, memory, forward.qkv, batch_head_index);
    std::vector<double> d_q(seq_len * head_dim);
    std::vector<double> d_k(seq_len * head_dim);
    std::vector<double> d_v(seq_len * head_dim);
    for (i64 query = 0; query < seq_len; ++query) {
      const i64 row = batch_head_index * seq_len + query;
      const i64 offset = forward.get_head_offset(d_out, batch_head_index) + query * d_out.column_count;
      const float* d_out_row = memory.get_pointer(d_out) + offset;
      const double delta = dot(d_out_row, memory.get_pointer(forward.out) + offset, head_dim);
      for (i64 key = forward.get_first_key(memory, batch_head_index, query); key <= query; ++key) {
        const double score = forward.scale * dot(head.get_query(query), head.get_key(key), head_dim);
        const double probability = std::exp(score - memory.get_pointer(forward.lse)[row]);
        const double dropout_scale = dropout_mask.get_scale(dropout_mask.get_row_seed(row), key);
        const double d_score = probability * (dropout_scale * dot(d_out_row, head.get_value(key), head_dim) - delta);
        add_scaled(&d_q[query * head_dim], forward.scale * d_score, head.get_key(key), head_dim);
        add_scaled(&d_k[key * head_dim], forward.scale * d_score, head.get_query(query), head_dim);
        add_scaled(&d_v[key * head_dim], probability * dropout_scale, d_out_row, head_dim);
      }
    }
    const QkvHeadView d_head(forward, memory, d_qkv, batch_head_index);
    for (i64 position = 0; position < seq_len; ++position) {
      store_sums(std::span(d_q).subspan(position * head_dim, head_dim), d_head.get_query(position), false);
      store_sums(std::span(d_k).subspan(position * head_dim, head_dim), d_head.get_key(position), false);
      store_sums(std::span(d_v).subspan(position * head_dim, head_dim), d_head.get_value(position), false);
    }
  }
  qk_norm_rope.run_backward(memory, forward.qkv, d_qkv, forward.num_heads, seq_len);
  sum_columns(memory, d_qkv, d_bias, accumulate_bias);
}

}  // namespace kiln
