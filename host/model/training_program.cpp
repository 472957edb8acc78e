#include "model/training_program.hpp"

#include "model/transformer.hpp"
#include "optim/optimizer.hpp"

namespace kiln {

ModelProgram::ModelProgram(const MicroBatchConfig& micro_batch, bool trainable)
    : parameters(program, micro_batch.precision, trainable),
      batch_inputs(make_batch_inputs(program, micro_batch.batch_size, micro_batch.seq_len)) {}

void ModelProgram::record_setup_graphs(u64 seed) {
  init_weights = program.begin_graph("init_weights");
  parameters.record_init_weights(program, seed);
  cast_weights = program.begin_graph("cast_weights");
  parameters.record_cast_weights(program);
}

TrainingProgram::TrainingProgram(const ModelConfig& config, const MicroBatchConfig& micro_batch,
                                 bool use_gradient_accumulation, u64 seed)
    : ModelProgram(micro_batch, true),
      recompute_level(micro_batch.recompute_level),
      step_stats(program.create_tensor("totals", Lifetime::persistent, DType::f32, 2, 1)) {
  if (micro_batch.use_fp8) fp8_scales.emplace(program);
  const auto record_model_graph = [&](const char* name, GraphMode mode) {
    const GraphId graph_id = program.begin_graph(name);
    GraphBuilder builder(program, parameters, config, batch_inputs, mode);
    builder.set_recompute_level(recompute_level);
    if (fp8_scales && mode != GraphMode::infer) builder.enable_fp8(*fp8_scales);
    const TransformerOutput output = build_transformer(builder, config);
    builder.record_loss(output.hidden_states, output.lm_head, step_stats.slice_rows(0, 1));
    if (mode != GraphMode::infer) builder.record_backward();
    return graph_id;
  };
  first_micro_step = single_micro_step = record_model_graph("first_micro_step", GraphMode::train);
  const GradientReducer reducer(program, parameters, micro_batch.data_parallel_config, config.hidden_size);
  sharding = OptimizerSharding(program, parameters, micro_batch.data_parallel_config);
  error_feedback = reducer.get_error_feedback();

  // FP8 may discard and repeat micro-steps, which must not modify the error feedback, so compression is deferred.
  const bool is_distributed = micro_batch.data_parallel_config.world_size > 1;
  const bool reduce_in_backward =
      is_distributed && !(fp8_scales && micro_batch.data_parallel_config.uses_compression());
  if (use_gradient_accumulation)
    middle_micro_step = last_micro_step = record_model_graph("middle_micro_step", GraphMode::accumulate);
  if (reduce_in_backward && use_gradient_accumulation) {
    last_micro_step = record_model_graph("last_micro_step", GraphMode::accumulate);
    reducer.record_reduction(program);
    single_micro_step = record_model_graph("single_micro_step", GraphMode::train);
  }
  if (reduce_in_backward) reducer.record_reduction(program);

  if (fp8_scales) {
    update_fp8_scales = program.begin_graph("update_fp8_scales");
    program.phase = Phase::update;
    for (const Tensor& scales :
         {fp8_scales->get_update_op().forward_scales, fp8_scales->get_update_op().gradient_scales}) {
      if (is_distributed) program.record_op("fp8", Collective{Collective::all_reduce_max, scales});
    }
    program.record_op("fp8", fp8_scales->get_update_op());
  }
  optimizer_step = program.begin_graph("optimizer_step");
  program.phase = Phase::update;
  if (!reduce_in_backward) reducer.record_reduction(program);
  reducer.record_zero_unwritten_gradients(program, program.get_graph(first_micro_step));
  moments = record_optimizer_step(program, parameters, sharding, batch_inputs.state, step_stats.slice_rows(1, 1),
                                  micro_batch.optimizer_kind);
  program.phase = Phase::communication;
  // All-reduce the loss under the label of the weight all-gather, so that the two run as one group.
  if (is_distributed) program.record_op("weights", Collective{Collective::all_reduce_sum, step_stats.slice_rows(0, 1)});
  sharding.record_weight_all_gather(program, program.get_graph(first_micro_step));
  eval_loss = record_model_graph("eval_loss", GraphMode::infer);
  record_setup_graphs(seed);
  sharding.record_gather_graphs(program);
}

void TrainingProgram::enable_ema() {
  ema = record_ema(program, parameters, sharding);
  sharding.record_gather_graphs(program);
}

GraphId TrainingProgram::get_micro_step_graph(i64 index, i64 micro_batch_count) const {
  if (index == 0) return micro_batch_count == 1 ? single_micro_step : first_micro_step;
  return index + 1 == micro_batch_count ? last_micro_step : middle_micro_step;
}

i64 TrainingProgram::count_bytes_sent() const {
  i64 bytes = 0;
  for (const GraphId graph_id : get_training_step_graphs(1)) {
    for (const OpNode& node : program.get_graph(graph_id).nodes) {
      if (const auto* op = std::get_if<Collective>(&node.op))
        bytes += op->count_bytes_sent(sharding.get_data_parallel_config().world_size);
    }
  }
  return bytes;
}

std::vector<GraphId> TrainingProgram::get_training_step_graphs(i64 micro_batch_count) const {
  std::vector<GraphId> graph_ids(micro_batch_count);
  for (i64 i = 0; i < micro_batch_count; ++i) graph_ids[i] = get_micro_step_graph(i, micro_batch_count);
  if (fp8_scales) graph_ids.push_back(update_fp8_scales);
  graph_ids.push_back(optimizer_step);
  return graph_ids;
}

LogitsProgram::LogitsProgram(const ModelConfig& config, const MicroBatchConfig& micro_batch, u64 seed)
    : ModelProgram(micro_batch, false), forward(program.begin_graph("forward")) {
  GraphBuilder builder(program, parameters, config, batch_inputs, GraphMode::infer);
  const TransformerOutput output = build_transformer(builder, config);
  logits = program.create_tensor("logits", Lifetime::persistent, DType::f32, output.hidden_states.row_count,
                                 output.lm_head.compute_weight.row_count);
  builder.record_logits(output.hidden_states, output.lm_head, logits);
  record_setup_graphs(seed);
}

}  // namespace kiln
