#include "model/decode_program.hpp"

#include "model/transformer.hpp"
#include "passes/decode_fusion.hpp"

namespace kiln {

DecodeProgram::DecodeProgram(const ModelConfig& config, const DecodeShape& shape, u64 seed)
    : ModelProgram({shape.slot_count, 1, shape.precision}, false),
      kv_cache{.slot_count = shape.slot_count, .max_seq_len = shape.max_seq_len},
      kv_copy_arguments(
          program.create_tensor("kv_copy_arguments", Lifetime::persistent, DType::i32, 2 * shape.slot_count, 1)),
      decode_step(program.begin_graph("decode_step")) {
  const i64 slot_count = shape.slot_count;
  batch_inputs.tokens = program.create_tensor("inputs", Lifetime::persistent, DType::i32, slot_count, 1);
  const auto append_input = [&](i64 column_count) {
    return program.append_tensor(batch_inputs.tokens, DType::i32, slot_count, column_count);
  };
  batch_inputs.positions = append_input(1);
  batch_inputs.sequences = append_input(shape.max_seq_len + 1);
  GraphBuilder decode_builder(program, parameters, config, batch_inputs, GraphMode::infer, &kv_cache);
  const TransformerOutput output = build_transformer(decode_builder, config);
  logits = program.create_tensor("logits", Lifetime::persistent, DType::f32, slot_count,
                                 output.lm_head.compute_weight.row_count);
  decode_builder.record_logits(output.hidden_states, output.lm_head, logits);

  for (const PrefillShape& prefill_shape : shape.prefill_shapes) {
    PrefillGraph& prefill = prefill_graphs.emplace_back(PrefillGraph{
        make_batch_inputs(program, prefill_shape.batch_size, prefill_shape.seq_len), program.begin_graph("prefill")});
    prefill.batch_inputs.slots =
        program.append_tensor(prefill.batch_inputs.state, DType::i32, prefill_shape.batch_size, 1);
    GraphBuilder prefill_builder(program, parameters, config, prefill.batch_inputs, GraphMode::infer, &kv_cache);
    build_transformer(prefill_builder, config);
    if (prefill_shape.use_decode_linear) fuse_decode_linears(program, prefill.graph_id, {});
  }
  if (slot_count > 1) {
    copy_kv_cache = program.begin_graph("copy_kv_cache");
    for (const auto& [name, layer_cache] : kv_cache.layers) {
      program.record_op(name, CopyKvCache{.source_slots = kv_copy_arguments.slice_rows(0, slot_count),
                                          .lengths = kv_copy_arguments.slice_rows(slot_count, slot_count),
                                          .cache = layer_cache});
    }
  }
  record_setup_graphs(seed);
  const auto quantized_matrices = shape.int8_weights
                                      ? record_int8_quantization(program, cast_weights, parameters, output.lm_head)
                                      : std::vector<QuantizedMatrix>();
  if (shape.use_decode_linear) fuse_decode_linears(program, decode_step, quantized_matrices);

  if (shape.sampler) {
    sample_op = SampleToken{.logits = logits,
                            .rng_keys = append_input(2),
                            .max_positions = append_input(1),
                            .tokens = batch_inputs.tokens,
                            .positions = batch_inputs.positions,
                            .sequences = batch_inputs.sequences,
                            .sampled_vocab_size = shape.sampler->sampled_vocab_size,
                            .settings = shape.sampler->settings};
    std::vector<OpNode>& nodes = program.get_graph(decode_step).nodes;
    if (const auto penalty = static_cast<float>(sample_op->settings.repetition_penalty); penalty != 1) {
      nodes.push_back({"sample", RepetitionPenalty{.sequences = sample_op->sequences,
                                                   .positions = batch_inputs.positions,
                                                   .logits = logits,
                                                   .penalty = penalty}});
    }
    nodes.push_back({"sample", *sample_op});
  }
  input_buffer = program.view_buffer(batch_inputs.tokens);
}

}  // namespace kiln
