// Code common to the decode_linear kernels, which compute a fused linear layer for small M:
//   out = activation(scales * (norm(x) * weights^T) + row_offsets + bias) + residual
// x is [GEMM_M, GEMM_K], weights is [GEMM_N, GEMM_K], and out is [GEMM_M, GEMM_N].
// Constants: see DecodeLinearArgs.
#pragma once

#include "abi/decode_linear.h"
#include "common/pdl.cuh"
#include "common/prefetch.cuh"
#include "common/reduce.cuh"
#include "math/activations.h"

namespace kiln {

#if INT8_WEIGHTS
using Weight = i8;
#else
using Weight = Element;
#endif

#if FP32_OUTPUT
using OutputElement = float;
#else
using OutputElement = Element;
#endif

inline const Weight* get_weight_row(const DecodeLinearArgs& args, i64 column) {
  return static_cast<const Weight*>(args.weights) + column * GEMM_K;
}

/// The sum and the sum of squares of a row. A single-pass variance is accurate enough, because the mean of the residual
/// stream is small relative to its standard deviation.
struct RowMoments {
  float sum = 0, square_sum = 0;

  void add(float x) {
    sum += x;
    square_sum += x * x;
  }

  template <int kLanes>
  [[nodiscard]] RowMoments reduce_over_lanes() const {
    return {warp_reduce<kLanes>(sum), warp_reduce<kLanes>(square_sum)};
  }
};

/// Applies LayerNorm or RMSNorm to the elements of one row, given its moments.
class RowNormalizer {
 public:
  RowNormalizer() = default;
  RowNormalizer(const RowMoments& moments, float epsilon) {
    const float mean = SUBTRACT_MEAN ? moments.sum * (1.0F / GEMM_K) : 0;
    rstd_ = rsqrtf(fmaxf(moments.square_sum * (1.0F / GEMM_K) - mean * mean, 0) + epsilon);
    offset_ = -mean * rstd_;
  }

  float operator()(float x, float weight, float bias) const { return (x * rstd_ + offset_) * weight + bias; }

 private:
  float rstd_ = 0, offset_ = 0;
};

/// The epilogue for N adjacent output columns. Its operands are loaded before the accumulators are ready.
template <int N>
class Epilogue {
 public:
  /// Loads scales and bias. May be called before the PDL wait.
  void load_parameters(const DecodeLinearArgs& args, i64 column) {
    if constexpr (INT8_WEIGHTS) scales_ = load_elements<N>(args.scales + column);
    if constexpr (HAS_BIAS) bias_ = load_elements<N>(args.bias + column);
  }

  void load_inputs(const DecodeLinearArgs& args, i64 row, i64 column) {
    if constexpr (HAS_ROW_OFFSETS) row_offset_ = args.row_offsets[row];
    if constexpr (HAS_RESIDUAL) residual_ = load_elements<N>(args.residual + row * GEMM_N + column);
  }

  void store_output(const DecodeLinearArgs& args, i64 row, i64 column, FloatVector<N> sums) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = (INT8_WEIGHTS ? sums[i] * scales_[i] : sums[i]) + (bias_[i] + row_offset_);
      sums[i] = apply_activation(static_cast<Activation>(ACTIVATION), value).value + residual_[i];
    }
    store_elements(static_cast<OutputElement*>(args.out) + row * GEMM_N + column, sums);
  }

 private:
  FloatVector<N> scales_, bias_, residual_;
  float row_offset_ = 0;
};

}  // namespace kiln
