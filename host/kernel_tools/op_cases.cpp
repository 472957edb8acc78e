#include "kernel_tools/op_cases.hpp"

#include <fmt/format.h>

#include <map>

#include "math/fp8.h"
#include "model/decode_program.hpp"

namespace kiln {
namespace {

ModelConfig make_small_config(i64 vocab_size, i64 num_heads, i64 head_dim, i64 intermediate_size, Activation activation,
                              float dropout_p) {
  return {.vocab_size = vocab_size,
          .hidden_size = num_heads * head_dim,
          .num_layers = 1,
          .num_heads = num_heads,
          .intermediate_size = intermediate_size,
          .activation = activation,
          .tie_word_embeddings = dropout_p == 0,
          .embedding_dropout = dropout_p,
          .attention_dropout = dropout_p,
          .residual_dropout = dropout_p};
}

/// Enables the options that GPT-2 lacks. `gated_mlp` selects a gated MLP with biases, otherwise QK-norm and RMSNorm.
ModelConfig add_architecture_options(ModelConfig model_config, bool gated_mlp) {
  model_config.gated_mlp = model_config.use_bias = gated_mlp;
  model_config.qk_norm = model_config.rms_norm = !gated_mlp;
  model_config.rope_theta = 1000;
  model_config.logit_softcap = 10;
  model_config.sliding_window = 100;
  model_config.document_separator = 1;
  return model_config;
}

/// Varies the generation options round-robin by `workload_index`.
DecodeShape make_decode_shape(const Workload& workload, DType precision, size_t workload_index) {
  constexpr SamplingSettings kSamplingSettings[] = {{.temperature = 0.9, .top_p = 0.5, .repetition_penalty = 1.3},
                                                    {.temperature = 2, .top_k = 40, .top_p = 0.3},
                                                    {.temperature = 0},
                                                    {.temperature = 1.5, .top_k = 3, .repetition_penalty = 0.9},
                                                    {}};
  // The KV cache is longer than the prompts, up to the model's context length.
  return {.slot_count = workload.batch_size,
          .max_seq_len = std::min(workload.seq_len + 2, workload.model_config.max_seq_len),
          .prefill_shapes = {{workload.batch_size, workload.seq_len}},
          .precision = precision,
          .use_decode_linear = workload.batch_size <= kMaxDecodeLinearRows,
          .int8_weights = workload_index % 2 == 1,
          .sampler = SamplerConfig{kSamplingSettings[workload_index % std::size(kSamplingSettings)],
                                   workload.model_config.vocab_size}};
}

template <class TypedOp>
void clear_rng_keys(TypedOp& op) {
  if constexpr (requires { op.inner; }) clear_rng_keys(op.inner);
  if constexpr (requires { op.forward; }) clear_rng_keys(op.forward);
  if constexpr (requires { op.dropout; }) op.dropout = {op.dropout.dropout_p};
  if constexpr (requires { op.rng_key; }) op.rng_key = 0;
}

/// Returns `op` with its operand addresses and RNG keys cleared, so that equivalent ops compare equal.
Op make_canonical_op(Op op) {
  for (const Operand& operand : get_operands(op)) operand.tensor->offset = operand.tensor->buffer_index = 0;
  std::visit([](auto& typed_op) { clear_rng_keys(typed_op); }, op);
  return op;
}

}  // namespace

std::string OpCase::get_name() const { return fmt::format("{}/{}", kiln::get_name(node.op), variant); }

std::vector<Workload> make_edge_case_workloads(bool fp8) {
  std::vector<Workload> workloads = {
      {make_small_config(65, 2, 15, 50, Activation::gelu_erf, 0), 3, 7},
      {make_small_config(3, 1, 7, 5, Activation::relu, 0.5F), 5, 1},
      {make_small_config(256, 3, 16, 100, Activation::silu, 0.1F), 67, 3},
      {make_small_config(1000, 3, 48, 264, Activation::relu2, 0), 2, 63},
      {make_small_config(131, 2, 64, 512, Activation::gelu_tanh, 0), 3, 329},
      {make_small_config(130, 3, 64, 72, Activation::gelu_tanh, 0.2F), 2, 256},
      {make_small_config(257, 2, 128, 136, Activation::mish, 0.1F), 2, 129},
      {make_small_config(50257, 1, 32, 128, Activation::quick_gelu, 0), 1, 65},
      {make_small_config(90, 3, 64, 416, Activation::gelu_tanh, 0), 2, 208},
      {make_small_config(80, 1, 128, 96, Activation::relu, 0.1F), 6, 80},
      {make_small_config(70, 6, 200, 8, Activation::tanh, 0), 1, 35},
      {make_small_config(600, 5, 32, 1632, Activation::gelu_tanh, 0), 37, 2},
      {make_small_config(12000, 5, 64, 1056, Activation::gelu_tanh, 0), 70, 1},
      {add_architecture_options(make_small_config(61, 2, 10, 50, Activation::silu, 0.1F), true), 3, 37,
       OptimizerKind::muon},
      {add_architecture_options(make_small_config(140, 2, 64, 96, Activation::silu, 0), true), 3, 523,
       OptimizerKind::muon},
      {add_architecture_options(make_small_config(150, 2, 128, 160, Activation::relu2, 0), false), 4, 400,
       OptimizerKind::muon},
      {make_small_config(300, 1, 64, 2368, Activation::gelu_tanh, 0), 1, 2},
  };
  // In a very small tensor, one element that rounds to the adjacent FP8 value exceeds the whole tensor's tolerance.
  std::erase_if(workloads, [&](const Workload& workload) {
    const bool is_aligned = workload.model_config.hidden_size % kFp8RowAlignment == 0 &&
                            workload.model_config.intermediate_size % kFp8RowAlignment == 0;
    return fp8 && (!is_aligned || workload.batch_size * workload.seq_len < kFp8RowAlignment);
  });
  return workloads;
}

std::vector<OpNode> collect_distinct_nodes(const std::vector<Workload>& workloads, const std::vector<DType>& precisions,
                                           bool fp8) {
  std::vector<OpNode> nodes;
  std::map<std::string, std::vector<Op>> seen_ops;  // keyed by format_operands()
  const auto add_nodes = [&](const Program& program, bool communication_only = false) {
    for (const OpGraph& graph : program.graphs) {
      for (const OpNode& node : graph.nodes) {
        if (std::holds_alternative<Collective>(node.op)) continue;  // runs in NCCL and requires other ranks
        if (communication_only && node.phase != Phase::communication) continue;
        std::vector<Op>& similar_ops = seen_ops[format_operands(node.op)];
        const Op canonical_op = make_canonical_op(node.op);
        if (std::find(similar_ops.begin(), similar_ops.end(), canonical_op) != similar_ops.end()) continue;
        similar_ops.push_back(canonical_op);
        nodes.push_back(node);
      }
    }
  };
  for (const DType precision : precisions) {
    for (const Workload& workload : workloads) {
      const MicroBatchConfig shape{.batch_size = workload.batch_size,
                                   .seq_len = workload.seq_len,
                                   .precision = precision,
                                   .use_fp8 = fp8,
                                   .optimizer_kind = workload.optimizer_kind};
      TrainingProgram training(workload.model_config, shape, true, 1);
      training.enable_ema();
      add_nodes(training.program);
      if (fp8) continue;
      const size_t workload_index = &workload - workloads.data();
      add_nodes(
          DecodeProgram(workload.model_config, make_decode_shape(workload, precision, workload_index), 1).program);
    }
  }
  for (const GradientReduceDType reduce_dtype : {GradientReduceDType::bf16, GradientReduceDType::one_bit}) {
    const MicroBatchConfig shape{.batch_size = 1, .seq_len = 1, .data_parallel_config = {1, 3, reduce_dtype}};
    add_nodes(TrainingProgram(make_small_config(5, 1, 150, 9, Activation::relu, 0), shape, false, 1).program, true);
  }
  return nodes;
}

std::vector<OpCase> enumerate_cases(const std::vector<OpNode>& nodes, const VariantRegistry& registry) {
  std::vector<OpCase> cases;
  for (const OpNode& node : nodes) {
    for (const VariantSupport& support : registry(node.op)) {
      if (support.unsupported_reason.empty()) cases.push_back({node, support.variant, support.workspace_bytes});
    }
  }
  return cases;
}

std::vector<SelectedVariant> to_selected_variants(const std::vector<OpCase>& cases) {
  std::vector<SelectedVariant> selected_variants;
  selected_variants.reserve(cases.size());
  for (const OpCase& op_case : cases) selected_variants.push_back({&op_case.node, op_case.variant});
  return selected_variants;
}

}  // namespace kiln
