#include "ops/layers/qk_norm_rope.hpp"

#include <cmath>
#include <numeric>
#include <span>

#include "math/positions.h"
#include "ops/layers/embedding.hpp"

namespace kiln {
namespace {

/// Applies RoPE to the first `vector_count` head vectors of `row`. `direction` is 1, or -1 for the inverse rotation.
void apply_rope(const QkNormRopeParams& params, float* row, i64 vector_count, i64 head_dim, i64 position,
                float direction) {
  if (params.rope_theta == 0) return;
  const double ratio = params.get_frequency_ratio(head_dim);
  for (int pair = 0; pair < head_dim / 2; ++pair) {
    const float angle = direction * compute_rope_angle(position, compute_inv_freq_fixed_point(ratio, pair));
    const float cosine = std::cos(angle);
    const float sine = std::sin(angle);
    for (float* x1 = row + pair; x1 < row + vector_count * head_dim; x1 += head_dim) {
      const float x2 = x1[head_dim / 2];
      x1[head_dim / 2] = x2 * cosine + *x1 * sine;
      *x1 = *x1 * cosine - x2 * sine;
    }
  }
}

float compute_mean_product(const float* a, const float* b, i64 size) {
  return std::transform_reduce(a, a + size, b, 0.0F) / static_cast<float>(size);
}

}  // namespace

double QkNormRopeParams::get_frequency_ratio(i64 head_dim) const {
  return std::pow(rope_theta, -2 / static_cast<double>(head_dim));
}

void QkNormRopeParams::run_backward(const BufferTable& memory, const Tensor& qkv, const Tensor& d_qkv, i64 num_heads,
                                    i64 seq_len) const {
  if (!*this) return;
  const i64 head_dim = qkv.column_count / (3 * num_heads);
#pragma omp parallel for
  for (i64 row = 0; row < qkv.row_count; ++row) {
    // A rotation preserves norms and dot products, so the QK-norm gradient can be computed on the rotated vectors.
    for (i64 vector_index = 0; vector_index < inv_rms.column_count; ++vector_index) {
      const float* output = memory.get_pointer(qkv.slice_rows(row, 1)) + vector_index * head_dim;
      float* gradient = memory.get_pointer(d_qkv.slice_rows(row, 1)) + vector_index * head_dim;
      const float projection = compute_mean_product(output, gradient, head_dim);
      const float rstd = memory.get_pointer(inv_rms.slice_rows(row, 1))[vector_index];
      for (i64 i = 0; i < head_dim; ++i) gradient[i] = (gradient[i] - output[i] * projection) * rstd;
    }
    apply_rope(*this, memory.get_pointer(d_qkv.slice_rows(row, 1)), 2 * num_heads, head_dim, row % seq_len, -1);
  }
}

Operands QkNormRope::get_operands() {
  return {{"qkv", &qkv, Access::update},
          {"positions", &positions, Access::read},
          {"inv_rms", &params.inv_rms, Access::write}};
}

void QkNormRope::run_reference(const BufferTable& memory) const {
  const i64 head_dim = get_head_dim();
#pragma omp parallel for
  for (i64 row = 0; row < qkv.row_count; ++row) {
    float* const values = memory.get_pointer(qkv.slice_rows(row, 1));
    for (i64 vector_index = 0; vector_index < params.inv_rms.column_count; ++vector_index) {
      const std::span head_vector(values + vector_index * head_dim, head_dim);
      const float rstd =
          1 / std::sqrt(compute_mean_product(head_vector.data(), head_vector.data(), head_dim) + epsilon);
      for (float& value : head_vector) value *= rstd;
      memory.get_pointer(params.inv_rms.slice_rows(row, 1))[vector_index] = rstd;
    }
    apply_rope(params, values, 2 * num_heads, head_dim,
               positions ? memory.get_pointer<i32>(positions)[row] : row % seq_len, 1);
  }
}

void QkNormRope::make_test_indices(const BufferTable& memory) const { fill_random_indices(memory, positions, 1 << 20); }

}  // namespace kiln
