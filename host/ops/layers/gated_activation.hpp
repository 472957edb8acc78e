#pragma once

#include "math/activations.h"
#include "ops/tensor.hpp"

namespace kiln {

/// out = activation(x[:, :intermediate_size]) * x[:, intermediate_size:]. With SiLU this is SwiGLU.
struct GatedActivation {
  static constexpr std::string_view name = "gated_activation";
  Tensor x;    // [token_count, 2 * intermediate_size]
  Tensor out;  // [token_count, intermediate_size]
  Activation activation{};

  Operands get_operands() { return {{"x", &x, Access::read}, {"out", &out, Access::write}}; }
  void run_reference(const BufferTable& memory) const;
  bool operator==(const GatedActivation&) const = default;
};

struct GatedActivationBackward {
  static constexpr std::string_view name = "gated_activation_backward";
  Tensor x, d_out, d_x;
  Tensor d_bias;  // optional: the column sums of d_x
  bool accumulate_bias = false;
  Activation activation{};

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const GatedActivationBackward&) const = default;
};

}  // namespace kiln
