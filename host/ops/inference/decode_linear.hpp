#pragma once

#include "math/activations.h"
#include "ops/layers/norm.hpp"

namespace kiln {

/// A fused linear layer for small M, where reading the weights dominates the run time:
///   out = activation(scales * (norm(x) * weights^T) + row_offsets + bias) + residual
/// Only x, weights and out are required. No layer has both an activation and a residual.
struct DecodeLinear {
  static constexpr std::string_view name = "decode_linear";
  Tensor x;                       // [M, K]
  Tensor norm_weight, norm_bias;  // fp32 [K]
  Tensor weights;                 // [N, K], with the dtype of x or int8
  Tensor scales;                  // fp32 [N], with int8 weights
  Tensor row_offsets;             // fp32 [M]
  Tensor bias;                    // [N], with the dtype of x
  Tensor residual;                // [M, N], with the dtype of x
  Tensor out;                     // [M, N], with the dtype of x or fp32
  float epsilon = 0;
  bool subtract_mean = true;  // false for RMSNorm
  Activation activation = Activation::linear;

  [[nodiscard]] i64 get_k() const { return x.column_count; }
  [[nodiscard]] double count_flops() const { return 2.0 * static_cast<double>(out.size() * get_k()); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;

  /// Returns norm(x) as computed by `run_norm`, or a copy of x if norm_weight is absent.
  [[nodiscard]] std::vector<float> compute_normalized_input(const BufferTable& memory,
                                                            void (*run_norm)(const Norm&, const BufferTable&)) const;
  bool operator==(const DecodeLinear&) const = default;
};

}  // namespace kiln
