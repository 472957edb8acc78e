#pragma once

#include <functional>
#include <set>

#include "graph/parameters.hpp"
#include "model/config.hpp"
#include "passes/fp8_rewriter.hpp"

namespace kiln {

/// Inputs that the host supplies for one micro-batch. The tensors are in one buffer, so a single copy uploads them.
struct BatchInputs {
  i64 batch_size = 0;
  i64 seq_len = 0;
  Tensor state;                                  // one StepState
  Tensor tokens, targets, sorted_token_indices;  // [batch_size * seq_len]
  Tensor positions;  // [batch_size]; decode only: the position of each sequence's current token
  Tensor slots;      // [batch_size]; prefill only: the KV cache slot of each sequence
  Tensor sequences;  // decode only: each sequence's tokens so far
};

BatchInputs make_batch_inputs(Program& program, i64 batch_size, i64 seq_len);

/// The KV cache of all layers. Each attention layer allocates its tensor when it is first recorded.
struct KvCache {
  i64 slot_count = 0;
  i64 max_seq_len = 0;
  std::map<std::string, LayerKvCache> layers;
};

enum class GraphMode {
  infer,       // no dropout and no gradients
  train,       // overwrites the parameter gradients
  accumulate,  // adds to the parameter gradients
};

/// Activations that the backward pass recomputes instead of saving. Each level includes the previous one.
enum class RecomputeLevel { none, mlp, norms_and_qkv };

constexpr std::string_view get_name(RecomputeLevel level) {
  constexpr std::string_view kNames[] = {"nothing", "the MLPs' hidden layers", "the hidden layers, norms and QKV"};
  return kNames[static_cast<int>(level)];
}

/// An `output` matrix projects into the residual stream or the logits. zero_init_projections initializes it to zero.
enum class WeightRole { input, output };

/// The residual stream. The residual add is never a separate op: it is fused into the branch's output GEMM or, with
/// residual dropout, into the next norm.
struct ResidualStream {
  Tensor sum;
  Tensor branch;
  bool branch_includes_residual = false;
  Tensor d_branch_bias;  // gradient of the branch's output bias, computed by the next norm's backward op
};

/// Records model layers into the most recent graph of a program. Each layer records its forward ops immediately and
/// pushes a closure onto the tape; `record_backward` calls the closures in reverse order to record the gradient ops.
class GraphBuilder {
 public:
  GraphBuilder(Program& program, ParameterRegistry& parameters, const ModelConfig& config,
               const BatchInputs& batch_inputs, GraphMode mode, KvCache* kv_cache = nullptr);

  void set_recompute_level(RecomputeLevel level) { recompute_level_ = level; }

  /// Runs the GEMMs of the transformer blocks in FP8. The LM head is excluded: logits need more than 3 mantissa bits.
  void enable_fp8(Fp8Scales& scales) { fp8_rewriter_.emplace(program_, scales); }

  /// Declares a [vocab_size, hidden_size] matrix, for the token embedding or the LM head.
  const Parameter& declare_token_embedding(const std::string& name, WeightRole role = WeightRole::input);

  ResidualStream record_embedding(const Parameter& token_embedding, const std::string& position_embedding_name);
  Tensor record_norm(const std::string& name, ResidualStream& residual);
  void record_attention_block(const std::string& name, const Tensor& x, float scale, ResidualStream& residual);
  void record_mlp(const std::string& name, const Tensor& x, ResidualStream& residual);

  /// Writes fp32 logits to `out`, including the columns of the vocabulary padding.
  void record_logits(const Tensor& x, const Parameter& lm_head, const Tensor& out);

  /// Sums the cross-entropy of the batch's targets into `total_loss`. Writes per-token losses to `losses`, if given.
  void record_loss(const Tensor& x, const Parameter& lm_head, const Tensor& total_loss, Tensor losses = {});

  void record_backward();

 private:
  struct LinearLayer {
    std::string name;
    const Parameter* weight;
    Tensor bias, d_bias;  // optional
  };

  /// The MLP's intermediate activations, and the tensor saved for their gradient: the activation's derivative or, in
  /// a gated MLP, the input of the gated activation.
  struct MlpActivations {
    Tensor values, saved_for_backward;
  };

  LinearLayer declare_linear(const std::string& name, i64 in_features, i64 out_features, WeightRole role,
                             i64 fused_matrix_count = 1);
  const Parameter* declare_bias(const std::string& layer_name, i64 size);
  Gemm rewrite_for_precision(const std::string& name, const Gemm& op) {
    return fp8_rewriter_ ? fp8_rewriter_->rewrite_gemm(name, op) : op;
  }
  Gemm make_forward_gemm(const LinearLayer& layer, const Tensor& x);
  Gemm make_input_gradient_gemm(const LinearLayer& layer, const Tensor& x, const Tensor& d_out);
  void record_weight_gradient(const std::string& name, const Parameter& weight, const Tensor& x, const Tensor& d_out);
  Tensor record_branch_output(const LinearLayer& layer, const Tensor& x, ResidualStream& residual);
  MlpActivations record_mlp_activations(const LinearLayer& up, const Tensor& x, bool save_for_backward);

  /// Returns the gradient of the output of `up`.
  Tensor record_mlp_activation_gradient(const LinearLayer& up, const LinearLayer& down,
                                        const MlpActivations& activations, const Tensor& d_branch);

  /// Returns the packed QKV tensor and the parameters of the QK-norm and RoPE applied to it.
  std::pair<Tensor, QkNormRopeParams> record_qkv(const LinearLayer& qkv_projection, const Tensor& x);
  void record_attention_bounds();
  void record_attention_op(const std::string& name, const Attention& op);

  /// For the backward pass: returns the forward activation `value`, or a recomputed copy if it was not saved.
  Tensor get_or_recompute(const Tensor& value);

  /// Returns the LM head weight that the loss GEMMs read: centered before rounding, except in fp32 or with a soft cap.
  Tensor prepare_lm_head_weight(const Parameter& lm_head);

  Tensor create_activation(const std::string& name, i64 column_count);
  Tensor get_or_create_gradient(const Tensor& value);
  Dropout make_dropout(float dropout_p);

  /// Marks the gradient of `parameter` as written. Returns true if this write must accumulate instead of overwriting.
  bool mark_gradient_written(const Parameter& parameter);

  Program& program_;
  ParameterRegistry& parameters_;
  const ModelConfig& config_;
  BatchInputs batch_inputs_;
  GraphMode mode_;
  KvCache* kv_cache_;
  RecomputeLevel recompute_level_ = RecomputeLevel::none;
  std::optional<Fp8GemmRewriter> fp8_rewriter_;
  Tensor attention_bounds_;
  u32 next_dropout_id_ = 0;
  std::vector<std::function<void()>> tape_;
  std::map<int, Tensor> gradients_;                             // keyed by the buffer of the forward activation
  std::map<int, std::function<Tensor()>> recompute_functions_;  // same key; only for activations that are not saved
  std::set<const Parameter*> written_gradients_;
};

}  // namespace kiln
