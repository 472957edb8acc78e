// The first and last ops of a Muon update (see math/muon.h). Between them, Newton-Schulz GEMMs orthogonalize
// `direction`.
#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// Clips the gradients, updates the momentum, and writes each matrix's update direction with a Frobenius norm of 1.
struct MuonDirection {
  static constexpr std::string_view name = "muon_direction";
  Tensor gradients, momentum;  // fp32, one flattened matrix per row
  Tensor direction;            // the same shape, in the compute dtype
  Tensor grad_norm_squared, state;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const { *memory.get_pointer(grad_norm_squared) = 3; }
  bool operator==(const MuonDirection&) const = default;
};

/// weights = weights * (1 - muon_learning_rate * weight_decay) - muon_learning_rate * lr_scale * direction
struct MuonStep {
  static constexpr std::string_view name = "muon_step";
  Tensor direction, weights;
  Tensor compute_weights;  // optional: a copy of weights in the compute dtype
  Tensor grad_norm_squared, state;
  float lr_scale = 1;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const { *memory.get_pointer(grad_norm_squared) = 3; }
  bool operator==(const MuonStep&) const = default;
};

}  // namespace kiln
