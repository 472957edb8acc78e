#pragma once

#include <span>

#include "passes/quantize_int8.hpp"

namespace kiln {

/// Rewrites a small-M forward graph, whose cost is dominated by launch overhead. Each GEMM becomes a DecodeLinear that
/// fuses the preceding norm and the following activation or residual add, and reads int8 weights if they are in
/// `quantized_matrices`. Other ops are unchanged.
void fuse_decode_linears(Program& program, GraphId graph_id, std::span<const QuantizedMatrix> quantized_matrices);

}  // namespace kiln
