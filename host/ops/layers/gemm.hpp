#pragma once

#include "math/activations.h"
#include "ops/reduce.hpp"

namespace kiln {

/// out [m, n] = scale * a [m, k] * b [k, n] + bias [n] + residual_scale * residual [m, n].
/// With a_transposed, a is stored as [k, m]; with b_transposed, b is stored as [n, k].
struct Gemm {
  static constexpr std::string_view name = "gemm";
  Tensor a, b;
  Tensor bias, residual;  // optional, with the dtype of out
  Tensor out;
  bool a_transposed = false;
  bool b_transposed = false;
  bool accumulate = false;  // add to out; cannot be combined with a residual
  Tensor a_scale, b_scale;  // one Fp8Scale each, if a and b are FP8
  float scale = 1;
  float residual_scale = 1;
  i64 batch_count = 1;  // the number of matrices stacked along the rows of a, b, residual and out

  [[nodiscard]] i64 get_k() const { return a_transposed ? a.row_count / batch_count : a.column_count; }
  [[nodiscard]] double count_flops() const { return 2.0 * static_cast<double>(out.size() * get_k()); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;

  /// Returns the single GEMM at `batch_index` of a batched GEMM.
  [[nodiscard]] Gemm get_batch_entry(i64 batch_index) const;

  /// For FP8 operands: dequantizes a and b to fp32 and calls `run_gemm` with the equivalent fp32 GEMM.
  void run_dequantized(const BufferTable& memory, void (*run_gemm)(const Gemm&, const BufferTable&)) const;
  bool operator==(const Gemm&) const = default;
};

/// A GEMM followed by an in-place activation. Saves the activation's derivative, which is all that its backward needs.
struct GemmBiasAct {
  static constexpr std::string_view name = "gemm_bias_act";
  Gemm gemm;
  Tensor derivative;  // optional
  Activation activation{};

  [[nodiscard]] double count_flops() const { return gemm.count_flops(); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const GemmBiasAct&) const = default;
};

/// A GEMM followed by gemm.out *= derivative and d_bias = the column sums of gemm.out.
struct GemmBiasActBackward {
  static constexpr std::string_view name = "gemm_bias_act_backward";
  Gemm gemm;
  Tensor derivative, d_bias;
  bool accumulate_bias = false;

  [[nodiscard]] double count_flops() const { return gemm.count_flops(); }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const { gemm.make_test_inputs(memory); }
  bool operator==(const GemmBiasActBackward&) const = default;
};

}  // namespace kiln
