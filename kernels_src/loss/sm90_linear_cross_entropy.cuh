// Fused LM head and cross-entropy loss for sm_90, with no separate softmax kernel over the logits.
//
// The kernels sm90_linear_cross_entropy_*.cu and two library GEMMs compute, for each row and in this order:
//   target_logit   t = the logit of the target token
//   exp_gemm       E = exp(x W^T - t), with E[target] = 0, and partial sums of s = rowsum(E)
//   finalize       loss = log(1 + s),   E[target] = -s,   row_scale = inv_target_count / (1 + s)
//   GEMM           d_x = E W
//   scale_grad     d_x *= row_scale
//   GEMM           dW = E^T (row_scale * x)
// The gradient of the logits is row_scale * E. bf16 stores E with a relative precision that is independent of the
// magnitude of the logits.
//
// Shapes (row-major, bf16): x and d_x [GEMM_M, GEMM_K]; W (`weight`) [GEMM_N, GEMM_K], whose rows from VOCAB_SIZE on
// are padding; E (`exp_logits`) [GEMM_M, GEMM_N].
// If HAS_SOFT_CAP, the stored E is multiplied by the soft cap's derivative.
// Constants: see Sm90LinearCrossEntropyArgs.
#pragma once

#include "abi/loss.h"
#include "common/reduce.cuh"
#include "math/activations.h"

namespace kiln {

/// Partial dot product of x[row] and weight[token] over every kVectorStride-th vector of 8 elements from
/// `first_vector`.
template <int kVectorStride>
inline float compute_partial_logit(const Sm90LinearCrossEntropyArgs& args, i64 row, i64 token, int first_vector) {
  float sum = 0;
#pragma unroll 4
  for (int k = 8 * first_vector; k < GEMM_K; k += 8 * kVectorStride) {
    const auto x = load_elements<8>(args.x + row * GEMM_K + k);
    const auto weights = load_elements<8>(args.weight + token * GEMM_K + k);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum += x[i] * weights[i];
  }
  return sum;
}

inline float apply_soft_cap(const Sm90LinearCrossEntropyArgs& args, float logit) {
  return HAS_SOFT_CAP ? LogitSoftCap(args.soft_cap)(logit) : logit;
}

inline float compute_soft_cap_derivative(const Sm90LinearCrossEntropyArgs& args, float capped_logit) {
  return HAS_SOFT_CAP ? LogitSoftCap(args.soft_cap).compute_derivative(capped_logit) : 1;
}

/// destination = scale * source, for 8 elements.
inline void scale_vector(bf16* destination, const bf16* source, float scale) {
  auto values = load_elements<8>(source);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] *= scale;
  store_elements(destination, values);
}

}  // namespace kiln
