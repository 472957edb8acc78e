#include "passes/quantize_int8.hpp"

namespace kiln {

std::vector<QuantizedMatrix> record_int8_quantization(Program& program, GraphId cast_weights,
                                                      const ParameterRegistry& parameters, const Parameter& lm_head) {
  std::vector<QuantizedMatrix> matrices;
  std::vector<OpNode> nodes;
  for (const Parameter& parameter : parameters.get_all()) {
    if (!parameter.is_linear_weight() && &parameter != &lm_head) continue;
    const auto create_tensor = [&](const char* suffix, DType dtype, i64 row_count, i64 column_count) {
      return program.create_tensor(parameter.name + suffix, Lifetime::persistent, dtype, row_count, column_count);
    };
    const Tensor weights = parameter.view_unpadded(parameter.master);
    QuantizedMatrix quantized{
        .compute_weight = parameter.compute_weight,
        .int8_weight = create_tensor(".int8", DType::i8, parameter.master.row_count, parameter.column_count),
        .scales = create_tensor(".scales", DType::f32, parameter.master.row_count, 1)};
    // A few of GPT-2's final hidden channels have magnitudes in the hundreds, and multiply LM head columns that are
    // nearly constant across the vocabulary. With per-row scales only, their rounding error raises perplexity by 6%.
    if (&parameter == &lm_head) {
      quantized.column_stats = create_tensor(".column_stats", DType::f32, parameter.column_count, 2);
      nodes.push_back({parameter.name, ComputeColumnStats{.weights = weights, .column_stats = quantized.column_stats}});
    }
    nodes.push_back({parameter.name, QuantizeInt8{.weights = weights,
                                                  .column_stats = quantized.column_stats,
                                                  .quantized = parameter.view_unpadded(quantized.int8_weight),
                                                  .scales = parameter.view_unpadded(quantized.scales)}});
    matrices.push_back(quantized);
  }
  std::vector<OpNode>& cast_nodes = program.get_graph(cast_weights).nodes;
  cast_nodes.insert(cast_nodes.begin(), nodes.begin(), nodes.end());
  return matrices;
}

}  // namespace kiln
