#include "model/eval_program.hpp"

#include "model/transformer.hpp"
#include "passes/quantize_int8.hpp"

namespace kiln {

EvalProgram::EvalProgram(const ModelConfig& config, const std::vector<MicroBatchConfig>& shapes, u64 seed,
                         bool int8_weights)
    : ModelProgram(shapes.front(), false) {
  const Tensor total_loss = program.create_tensor("total", Lifetime::persistent, DType::f32, 1, 1);
  const Parameter* lm_head = nullptr;
  for (const MicroBatchConfig& shape : shapes) {
    const EvalGraph eval_graph{
        .batch_inputs =
            eval_graphs.empty() ? batch_inputs : make_batch_inputs(program, shape.batch_size, shape.seq_len),
        .losses =
            program.create_tensor("losses", Lifetime::persistent, DType::f32, shape.batch_size * shape.seq_len, 1),
        .graph_id = program.begin_graph("eval_loss")};
    GraphBuilder builder(program, parameters, config, eval_graph.batch_inputs, GraphMode::infer);
    const TransformerOutput output = build_transformer(builder, config);
    builder.record_loss(output.hidden_states, output.lm_head, total_loss, eval_graph.losses);
    eval_graphs.push_back(eval_graph);
    lm_head = &output.lm_head;
  }
  record_setup_graphs(seed);
  if (int8_weights) record_int8_quantization(program, cast_weights, parameters, *lm_head);
}

}  // namespace kiln
