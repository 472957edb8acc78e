#include "model/graph_builder.hpp"

#include <cmath>
#include <tuple>

namespace kiln {
namespace {

/// The vocabulary is padded to a multiple of this, so that tensor-core GEMMs have only full tiles.
constexpr i64 kVocabSizeAlignment = 128;

/// The loss is computed in chunks of rows with at most this many bytes of logits, so the full logits are never stored.
constexpr i64 kMaxLogitsChunkBytes = i64{1} << 30;

i64 compute_logits_chunk_rows(i64 row_count, i64 row_bytes) {
  constexpr i64 kRowAlignment = 128;
  const i64 max_chunk_rows =
      std::max(kRowAlignment, static_cast<i64>(std::bit_floor<u64>(kMaxLogitsChunkBytes / row_bytes)));
  return std::min(row_count, round_up(ceil_div(row_count, ceil_div(row_count, max_chunk_rows)), kRowAlignment));
}

}  // namespace

BatchInputs make_batch_inputs(Program& program, i64 batch_size, i64 seq_len) {
  const Tensor state = program.create_tensor("feed", Lifetime::persistent, DType::bytes, 1, sizeof(StepState));
  const auto append_token_tensor = [&] { return program.append_tensor(state, DType::i32, batch_size * seq_len, 1); };
  return {.batch_size = batch_size,
          .seq_len = seq_len,
          .state = state,
          .tokens = append_token_tensor(),
          .targets = append_token_tensor(),
          .sorted_token_indices = append_token_tensor()};
}

GraphBuilder::GraphBuilder(Program& program, ParameterRegistry& parameters, const ModelConfig& config,
                           const BatchInputs& batch_inputs, GraphMode mode, KvCache* kv_cache)
    : program_(program),
      parameters_(parameters),
      config_(config),
      batch_inputs_(batch_inputs),
      mode_(mode),
      kv_cache_(kv_cache) {}

const Parameter& GraphBuilder::declare_token_embedding(const std::string& name, WeightRole role) {
  return parameters_.declare_parameter(
      program_, {.name = name + ".weight",
                 .row_count = config_.vocab_size,
                 .column_count = config_.hidden_size,
                 .stddev = role == WeightRole::output && config_.zero_init_projections ? 0 : config_.init_stddev,
                 .padding_row_count = round_up(config_.vocab_size, kVocabSizeAlignment) - config_.vocab_size});
}

ResidualStream GraphBuilder::record_embedding(const Parameter& token_embedding,
                                              const std::string& position_embedding_name) {
  const ParameterSpec position_spec{.name = position_embedding_name + ".weight",
                                    .row_count = config_.max_seq_len,
                                    .column_count = config_.hidden_size,
                                    .stddev = config_.init_stddev};
  const Parameter* position_embedding =
      config_.rope_theta ? nullptr : &parameters_.declare_parameter(program_, position_spec);
  const i64 position_count = batch_inputs_.positions ? config_.max_seq_len : batch_inputs_.seq_len;
  record_attention_bounds();
  const Embedding op{.tokens = batch_inputs_.tokens,
                     .positions = batch_inputs_.positions,
                     .token_embedding = token_embedding.view_unpadded(token_embedding.master),
                     .position_embedding = position_embedding != nullptr
                                               ? position_embedding->master.slice_rows(0, position_count)
                                               : Tensor{},
                     .out = create_activation("embed", config_.hidden_size),
                     .seq_len = position_count,
                     .dropout = make_dropout(config_.embedding_dropout)};
  program_.record_op("embed", op);

  tape_.emplace_back([this, op, &token_embedding, position_embedding] {
    if (!mark_gradient_written(token_embedding)) program_.record_op("embed", FillZero{token_embedding.gradient});
    program_.record_op(
        "embed", EmbeddingBackward{.tokens = op.tokens,
                                   .sorted_token_indices = batch_inputs_.sorted_token_indices,
                                   .d_out = get_or_create_gradient(op.out),
                                   .d_token_embedding = token_embedding.view_unpadded(token_embedding.gradient),
                                   .d_position_embedding = position_embedding != nullptr
                                                               ? position_embedding->gradient.slice_rows(0, op.seq_len)
                                                               : Tensor{},
                                   .accumulate_positions = mode_ == GraphMode::accumulate,
                                   .seq_len = op.seq_len,
                                   .dropout = op.dropout});
  });
  return {.sum = op.out};
}

Tensor GraphBuilder::record_norm(const std::string& name, ResidualStream& residual) {
  const Parameter& weight = parameters_.declare_parameter(
      program_, {.name = name + ".weight", .column_count = config_.hidden_size, .mean = 1});
  const Parameter* bias = config_.rms_norm ? nullptr : declare_bias(name, config_.hidden_size);
  const auto make_norm_op = [this, name, &weight, bias](const Tensor& x) {
    return Norm{.x = x,
                .weight = weight.master,
                .bias = bias != nullptr ? bias->master : Tensor{},
                .out = create_activation(name, config_.hidden_size),
                .stats = program_.create_tensor(name + ".stats", Lifetime::temporary, DType::f32, x.row_count, 2),
                .epsilon = config_.norm_epsilon,
                .subtract_mean = !config_.rms_norm,
                .seq_len = batch_inputs_.seq_len};
  };
  Norm op = make_norm_op(residual.branch_includes_residual ? residual.branch : residual.sum);
  if (residual.branch && !residual.branch_includes_residual) {
    op.branch = residual.branch;
    op.sum = create_activation(name + ".sum", config_.hidden_size);
    op.dropout = make_dropout(config_.residual_dropout);
  }
  program_.record_op(name, op);

  const Tensor sum = op.branch ? op.sum : op.x;
  if (recompute_level_ >= RecomputeLevel::norms_and_qkv) {
    recompute_functions_[op.out.buffer_index] = [this, name, make_norm_op, sum] {
      const Norm recompute_op = make_norm_op(sum);
      program_.record_op(name, recompute_op);
      return recompute_op.out;
    };
  }
  tape_.emplace_back([this, name, op, sum, &weight, bias, residual] {
    const NormBackward backward_op{.d_out = get_or_create_gradient(op.out),
                                   .d_residual = gradients_[sum.buffer_index],  // written by the next norm, if any
                                   .sum = sum,
                                   .stats = op.stats,
                                   .weight = op.weight,
                                   .d_sum = create_activation(name + ".d_sum", config_.hidden_size),
                                   .d_branch = op.dropout ? get_or_create_gradient(op.branch) : Tensor{},
                                   .d_weight = weight.gradient,
                                   .d_bias = bias != nullptr ? bias->gradient : Tensor{},
                                   .d_branch_bias = residual.d_branch_bias,
                                   .accumulate = mark_gradient_written(weight),
                                   .subtract_mean = op.subtract_mean,
                                   .seq_len = op.seq_len,
                                   .dropout = op.dropout};
    program_.record_op(name, backward_op);
    gradients_[residual.sum.buffer_index] = backward_op.d_sum;
    if (residual.branch && !op.dropout) gradients_[residual.branch.buffer_index] = backward_op.d_sum;
  });
  residual = {.sum = sum};
  return op.out;
}

void GraphBuilder::record_attention_block(const std::string& name, const Tensor& x, float scale,
                                          ResidualStream& residual) {
  const LinearLayer qkv_projection =
      declare_linear(name + ".c_attn", config_.hidden_size, config_.hidden_size, WeightRole::input, 3);
  const LinearLayer output_projection =
      declare_linear(name + ".c_proj", config_.hidden_size, config_.hidden_size, WeightRole::output);
  const auto [qkv, qk_norm_rope_params] = record_qkv(qkv_projection, x);
  const Attention op{.qkv = qkv,
                     .out = create_activation(name, config_.hidden_size),
                     .lse = program_.create_tensor(name + ".lse", Lifetime::temporary, DType::f32,
                                                   batch_inputs_.batch_size * config_.num_heads, batch_inputs_.seq_len),
                     .bounds = attention_bounds_,
                     .num_heads = config_.num_heads,
                     .scale = scale,
                     .dropout = make_dropout(config_.attention_dropout)};
  record_attention_op(name, op);
  const Tensor branch = record_branch_output(output_projection, op.out, residual);

  tape_.emplace_back([this, name, qkv_projection, output_projection, x, op, qk_norm_rope_params = qk_norm_rope_params,
                      branch] {
    const Tensor d_qkv = get_or_create_gradient(op.qkv);
    record_weight_gradient(output_projection.name, *output_projection.weight, op.out, get_or_create_gradient(branch));
    program_.record_op(output_projection.name,
                       make_input_gradient_gemm(output_projection, op.out, get_or_create_gradient(branch)));
    AttentionBackward backward_op{.forward = op,
                                  .d_out = get_or_create_gradient(op.out),
                                  .d_qkv = d_qkv,
                                  .qk_norm_rope = qk_norm_rope_params,
                                  .d_bias = qkv_projection.d_bias,
                                  .accumulate_bias = mode_ == GraphMode::accumulate};
    if (recompute_level_ >= RecomputeLevel::norms_and_qkv)
      std::tie(backward_op.forward.qkv, backward_op.qk_norm_rope) = record_qkv(qkv_projection, get_or_recompute(x));
    program_.record_op(name, backward_op);
    record_weight_gradient(qkv_projection.name, *qkv_projection.weight, get_or_recompute(x), d_qkv);
    program_.record_op(qkv_projection.name, make_input_gradient_gemm(qkv_projection, x, d_qkv));
  });
}

void GraphBuilder::record_mlp(const std::string& name, const Tensor& x, ResidualStream& residual) {
  const LinearLayer up = declare_linear(name + ".c_fc", config_.hidden_size, config_.intermediate_size,
                                        WeightRole::input, config_.gated_mlp ? 2 : 1);
  const LinearLayer down =
      declare_linear(name + ".c_proj", config_.intermediate_size, config_.hidden_size, WeightRole::output);
  const MlpActivations forward_activations =
      record_mlp_activations(up, x, mode_ != GraphMode::infer && recompute_level_ < RecomputeLevel::mlp);
  const Tensor branch = record_branch_output(down, forward_activations.values, residual);

  tape_.emplace_back([this, up, down, x, forward_activations, branch] {
    const MlpActivations activations = forward_activations.saved_for_backward
                                           ? forward_activations
                                           : record_mlp_activations(up, get_or_recompute(x), true);
    record_weight_gradient(down.name, *down.weight, activations.values, get_or_create_gradient(branch));
    const Tensor d_up = record_mlp_activation_gradient(up, down, activations, get_or_create_gradient(branch));
    record_weight_gradient(up.name, *up.weight, get_or_recompute(x), d_up);
    program_.record_op(up.name, make_input_gradient_gemm(up, x, d_up));
  });
}

void GraphBuilder::record_logits(const Tensor& x, const Parameter& lm_head, const Tensor& out) {
  program_.record_op("head", Gemm{.a = x, .b = lm_head.compute_weight, .out = out, .b_transposed = true});
  if (config_.logit_softcap) program_.record_op("head", SoftCap{out, *config_.logit_softcap});
}

void GraphBuilder::record_loss(const Tensor& x, const Parameter& lm_head, const Tensor& total_loss, Tensor losses) {
  const bool is_training = mode_ != GraphMode::infer;
  if (!losses) losses = program_.create_tensor("losses", Lifetime::temporary, DType::f32, x.row_count, 1);
  const i64 chunk_rows =
      compute_logits_chunk_rows(x.row_count, lm_head.compute_weight.row_count * get_element_bytes(x.dtype));
  const Tensor lm_head_weight = prepare_lm_head_weight(lm_head);
  // The LM head's gradients are recorded here instead of on the tape, because each chunk's logits are then discarded.
  for (i64 first_row = 0; first_row < x.row_count; first_row += chunk_rows) {
    const i64 row_count = std::min(chunk_rows, x.row_count - first_row);
    LinearCrossEntropy op{.x = x.slice_rows(first_row, row_count),
                          .lm_head = lm_head_weight,
                          .targets = batch_inputs_.targets.slice_rows(first_row, row_count),
                          .losses = losses.slice_rows(first_row, row_count),
                          .vocab_size = config_.vocab_size,
                          .cap = config_.logit_softcap.value_or(0)};
    if (is_training) {
      op.state = batch_inputs_.state;
      op.d_x = get_or_create_gradient(x).slice_rows(first_row, row_count);
      op.d_lm_head = lm_head.gradient;
      op.accumulate = mark_gradient_written(lm_head);
    }
    program_.record_op("head", op);
  }
  program_.record_op("head", Sum{.values = losses, .total = total_loss, .accumulate = mode_ == GraphMode::accumulate});
}

void GraphBuilder::record_backward() {
  program_.phase = Phase::backward;
  for (; !tape_.empty(); tape_.pop_back()) tape_.back()();
}

GraphBuilder::LinearLayer GraphBuilder::declare_linear(const std::string& name, i64 in_features, i64 out_features,
                                                       WeightRole role, i64 fused_matrix_count) {
  // Each layer adds two branches to the residual stream. This scaling keeps its variance independent of num_layers.
  const float output_stddev =
      config_.zero_init_projections ? 0 : config_.init_stddev / std::sqrt(2 * static_cast<float>(config_.num_layers));
  LinearLayer layer{name, &parameters_.declare_parameter(
                              program_, {.name = name + ".weight",
                                         .row_count = fused_matrix_count * out_features,
                                         .column_count = in_features,
                                         .stddev = role == WeightRole::output ? output_stddev : config_.init_stddev,
                                         .saved_transposed = true,
                                         .fused_matrix_count = fused_matrix_count})};
  if (const Parameter* bias = declare_bias(name, fused_matrix_count * out_features)) {
    layer.bias = bias->compute_weight;
    layer.d_bias = bias->gradient;
  }
  return layer;
}

const Parameter* GraphBuilder::declare_bias(const std::string& layer_name, i64 size) {
  return config_.use_bias
             ? &parameters_.declare_parameter(program_, {.name = layer_name + ".bias", .column_count = size})
             : nullptr;
}

Gemm GraphBuilder::make_forward_gemm(const LinearLayer& layer, const Tensor& x) {
  return rewrite_for_precision(layer.name, {.a = x,
                                            .b = layer.weight->compute_weight,
                                            .bias = layer.bias,
                                            .out = create_activation(layer.name, layer.weight->row_count),
                                            .b_transposed = true});
}

Gemm GraphBuilder::make_input_gradient_gemm(const LinearLayer& layer, const Tensor& x, const Tensor& d_out) {
  return rewrite_for_precision(layer.name,
                               {.a = d_out, .b = layer.weight->compute_weight, .out = get_or_create_gradient(x)});
}

void GraphBuilder::record_weight_gradient(const std::string& name, const Parameter& weight, const Tensor& x,
                                          const Tensor& d_out) {
  const Gemm op{
      .a = d_out, .b = x, .out = weight.gradient, .a_transposed = true, .accumulate = mark_gradient_written(weight)};
  program_.record_op(name, rewrite_for_precision(name, op));
}

Tensor GraphBuilder::record_branch_output(const LinearLayer& layer, const Tensor& x, ResidualStream& residual) {
  Gemm op = make_forward_gemm(layer, x);
  residual.branch_includes_residual = mode_ == GraphMode::infer || config_.residual_dropout == 0;
  if (residual.branch_includes_residual) op.residual = residual.sum;
  program_.record_op(layer.name, op);
  residual.branch = op.out;
  residual.d_branch_bias = layer.d_bias;
  return op.out;
}

GraphBuilder::MlpActivations GraphBuilder::record_mlp_activations(const LinearLayer& up, const Tensor& x,
                                                                  bool save_for_backward) {
  const Gemm op = make_forward_gemm(up, x);
  if (config_.gated_mlp) {
    const GatedActivation gate{op.out, create_activation(up.name + ".gated", config_.intermediate_size),
                               config_.activation};
    program_.record_op(up.name, op);
    program_.record_op(up.name, gate);
    return {gate.out, save_for_backward ? gate.x : Tensor{}};
  }
  const Tensor derivative =
      save_for_backward ? create_activation(up.name + ".derivative", config_.intermediate_size) : Tensor{};
  program_.record_op(up.name, GemmBiasAct{op, derivative, config_.activation});
  return {op.out, derivative};
}

Tensor GraphBuilder::record_mlp_activation_gradient(const LinearLayer& up, const LinearLayer& down,
                                                    const MlpActivations& activations, const Tensor& d_branch) {
  const Gemm op = make_input_gradient_gemm(down, activations.values, d_branch);
  const bool accumulate = mode_ == GraphMode::accumulate;
  if (config_.gated_mlp) {
    program_.record_op(down.name, op);
    program_.record_op(up.name, GatedActivationBackward{activations.saved_for_backward, op.out,
                                                        get_or_create_gradient(activations.saved_for_backward),
                                                        up.d_bias, accumulate, config_.activation});
    return get_or_create_gradient(activations.saved_for_backward);
  }
  program_.record_op(down.name, GemmBiasActBackward{op, activations.saved_for_backward, up.d_bias, accumulate});
  return op.out;
}

std::pair<Tensor, QkNormRopeParams> GraphBuilder::record_qkv(const LinearLayer& qkv_projection, const Tensor& x) {
  const Gemm op = make_forward_gemm(qkv_projection, x);
  program_.record_op(qkv_projection.name, op);
  QkNormRopeParams qk_norm_rope_params{.rope_theta = config_.rope_theta.value_or(0)};
  if (config_.qk_norm)
    qk_norm_rope_params.inv_rms = program_.create_tensor(qkv_projection.name + ".inv_rms", Lifetime::temporary,
                                                         DType::f32, x.row_count, 2 * config_.num_heads);
  if (qk_norm_rope_params)
    program_.record_op(qkv_projection.name, QkNormRope{op.out, batch_inputs_.positions, qk_norm_rope_params,
                                                       config_.num_heads, batch_inputs_.seq_len, config_.norm_epsilon});
  return {op.out, qk_norm_rope_params};
}

void GraphBuilder::record_attention_bounds() {
  const Tensor tokens =
      batch_inputs_.positions ? batch_inputs_.sequences : batch_inputs_.tokens.reshape_rows(batch_inputs_.batch_size);
  const i64 window = std::min(config_.sliding_window.value_or(tokens.column_count), tokens.column_count);
  if (!config_.document_separator && window == tokens.column_count) return;
  attention_bounds_ =
      program_.create_tensor("attention_bounds", Lifetime::temporary, DType::i32, batch_inputs_.tokens.row_count, 2);
  program_.record_op("embed",
                     ComputeAttentionBounds{tokens, batch_inputs_.positions, attention_bounds_, window,
                                            static_cast<i32>(config_.document_separator.value_or(kNoSeparator))});
}

void GraphBuilder::record_attention_op(const std::string& name, const Attention& op) {
  if (kv_cache_ == nullptr) return program_.record_op(name, op);
  LayerKvCache& layer_cache = kv_cache_->layers[name];
  if (!layer_cache.entries) {
    const i64 vector_count = kv_cache_->slot_count * 2 * op.num_heads * kv_cache_->max_seq_len;
    layer_cache = {.entries = program_.create_tensor(name + ".kv_cache", Lifetime::persistent, op.qkv.dtype,
                                                     vector_count, op.get_head_dim()),
                   .num_heads = op.num_heads,
                   .max_seq_len = kv_cache_->max_seq_len};
  }
  if (batch_inputs_.positions) {
    program_.record_op(name, DecodeAttention{.qkv = op.qkv,
                                             .positions = batch_inputs_.positions,
                                             .bounds = op.bounds,
                                             .cache = layer_cache,
                                             .out = op.out,
                                             .scale = op.scale});
  } else {
    program_.record_op(name, WriteKvCache{.qkv = op.qkv, .slots = batch_inputs_.slots, .cache = layer_cache});
    program_.record_op(name, op);
  }
}

Tensor GraphBuilder::get_or_recompute(const Tensor& value) {
  const auto it = recompute_functions_.find(value.buffer_index);
  if (it == recompute_functions_.end()) return value;
  const Tensor recomputed = it->second();
  it->second = [recomputed] { return recomputed; };
  return recomputed;
}

Tensor GraphBuilder::prepare_lm_head_weight(const Parameter& lm_head) {
  // A soft cap is not invariant to shifting the logits. It also prevents the drift that makes centering necessary.
  if (lm_head.compute_weight.dtype == DType::f32 || config_.logit_softcap) return lm_head.compute_weight;
  const Tensor centered_weight = program_.create_tensor("head", Lifetime::temporary, lm_head.compute_weight.dtype,
                                                        lm_head.compute_weight.row_count, config_.hidden_size);
  // Insert at the start of the graph, so that the op can overlap with the layers.
  std::vector<OpNode>& nodes = program_.graphs.back().nodes;
  nodes.insert(nodes.begin(), {"head", CenterLmHead{lm_head.master, centered_weight, config_.vocab_size}});
  return centered_weight;
}

Tensor GraphBuilder::create_activation(const std::string& name, i64 column_count) {
  return program_.create_tensor(name, Lifetime::temporary, parameters_.get_precision(),
                                batch_inputs_.batch_size * batch_inputs_.seq_len, column_count);
}

Tensor GraphBuilder::get_or_create_gradient(const Tensor& value) {
  Tensor& gradient = gradients_[value.buffer_index];
  if (!gradient)
    gradient = create_activation(program_.buffers[value.buffer_index].name + ".gradient", value.column_count);
  return gradient;
}

Dropout GraphBuilder::make_dropout(float dropout_p) {
  if (mode_ == GraphMode::infer || dropout_p == 0) return {};
  return {.dropout_p = dropout_p, .op_id = next_dropout_id_++, .state = batch_inputs_.state};
}

bool GraphBuilder::mark_gradient_written(const Parameter& parameter) {
  return !written_gradients_.insert(&parameter).second || mode_ == GraphMode::accumulate;
}

}  // namespace kiln
