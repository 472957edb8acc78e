#pragma once

#include "graph/parameters.hpp"

namespace kiln {

/// A weight matrix quantized to int8.
struct QuantizedMatrix {
  Tensor compute_weight;  // the dequantized weight, which large-M GEMMs read instead
  Tensor int8_weight, scales;
  Tensor column_stats;  // present only for the LM head
};

/// Adds int8 quantization of the linear weights and `lm_head` to the `cast_weights` graph. The master weights are
/// overwritten with the dequantized values, so graphs compute the same model whichever copy they read.
std::vector<QuantizedMatrix> record_int8_quantization(Program& program, GraphId cast_weights,
                                                      const ParameterRegistry& parameters, const Parameter& lm_head);

}  // namespace kiln
