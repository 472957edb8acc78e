#pragma once

#include "math/activations.h"
#include "ops/tensor.hpp"

namespace kiln::cpu {

/// Applies `activation` to `values` in place. Also writes the derivatives if the `derivatives` tensor is present.
void apply_activation_in_place(Activation activation, const Tensor& values, const Tensor& derivatives,
                               const BufferTable& memory);

}  // namespace kiln::cpu
