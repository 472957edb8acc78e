// The ops for int8 weight-only quantization. A matrix has one scale per row: weight = int8 value * row scale. The
// columns of the LM head differ too much for that, so they are standardized first:
//   weight = int8 value * row scale * column stddev + column mean
#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// Computes the mean and standard deviation of each column of `weights`.
struct ComputeColumnStats {
  static constexpr std::string_view name = "column_stats";
  Tensor weights;       // fp32 [row_count, column_count]
  Tensor column_stats;  // [column_count, 2]: one ColumnStats per column; a stddev of 0 is stored as 1

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const ComputeColumnStats&) const = default;
};

/// Quantizes `weights` to int8 and overwrites `weights` with the dequantized values.
struct QuantizeInt8 {
  static constexpr std::string_view name = "quantize_int8";
  Tensor weights;       // fp32 [row_count, column_count]
  Tensor column_stats;  // optional: the output of ComputeColumnStats
  Tensor quantized;     // int8 [row_count, column_count]
  Tensor scales;        // [row_count]

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const QuantizeInt8&) const = default;
};

/// Folds the column statistics of a quantized weight matrix into the GEMM's other operand:
/// out[r][c] = x[r][c] * stddev[c], and row_offsets[r] = dot(x[r], mean).
struct ScaleInputs {
  static constexpr std::string_view name = "scale_inputs";
  Tensor x;             // [row_count, column_count], as is out
  Tensor column_stats;  // the output of ComputeColumnStats
  Tensor out;
  Tensor row_offsets;  // fp32 [row_count]

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const ScaleInputs&) const = default;
};

}  // namespace kiln
