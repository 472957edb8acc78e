// Graph rewrite that converts GEMMs to FP8. The layers of the model contain no other FP8 logic.
#pragma once

#include <map>

#include "graph/program.hpp"

namespace kiln {

/// One FP8 scale per quantized tensor of the model, common to all graphs.
class Fp8Scales {
 public:
  explicit Fp8Scales(Program& program);

  /// Returns the Fp8Scale of the tensor named `tensor_name`, allocating it on first use.
  Tensor get_or_create_scale(Program& program, const std::string& tensor_name, DType format);

  /// Returns the op that checks and updates all scales allocated so far.
  [[nodiscard]] const UpdateFp8Scales& get_update_op() const { return update_op_; }

 private:
  UpdateFp8Scales update_op_;
  std::map<std::string, Tensor> scales_by_name_;
};

/// Rewrites GEMMs for the most recent graph of a program.
class Fp8GemmRewriter {
 public:
  Fp8GemmRewriter(Program& program, Fp8Scales& scales) : program_(program), scales_(scales) {}

  /// Returns `op` with FP8 copies as operands A and B. The producer of an activation or gradient is rewritten to also
  /// write the FP8 copy; for a weight, a QuantizeFp8 op is recorded.
  Gemm rewrite_gemm(const std::string& label, Gemm op);

 private:
  const Fp8Copy& get_or_create_copy(const std::string& label, const Tensor& tensor);
  Fp8Copy create_copy(const std::string& tensor_name, const Tensor& tensor, DType format);

  Program& program_;
  Fp8Scales& scales_;
  std::map<std::pair<int, i64>, Fp8Copy> copies_;  // keyed by (buffer, offset) of the source tensor
};

}  // namespace kiln
