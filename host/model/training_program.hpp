// The training and logits programs, built on build_transformer().
#pragma once

#include <optional>

#include "model/graph_builder.hpp"
#include "optim/optimizer.hpp"
#include "passes/gradient_reducer.hpp"

namespace kiln {

/// The dimensions of one micro-batch, its activation dtype and the training options that affect its graphs.
struct MicroBatchConfig {
  i64 batch_size = 0;
  i64 seq_len = 0;
  DType precision = DType::f32;
  RecomputeLevel recompute_level = RecomputeLevel::none;
  bool use_fp8 = false;                                 // training only
  DataParallelConfig data_parallel_config;              // training only
  OptimizerKind optimizer_kind = OptimizerKind::adamw;  // training only
};

/// Base of all model programs.
struct ModelProgram {
  Program program;
  ParameterRegistry parameters;
  BatchInputs batch_inputs;
  GraphId init_weights;  // randomly initializes the master weights
  GraphId cast_weights;  // run it after initializing or loading the master weights

  ModelProgram(const MicroBatchConfig& micro_batch, bool trainable);

 protected:
  void record_setup_graphs(u64 seed);
};

struct TrainingProgram : ModelProgram {
  struct StepStats {
    float loss_sum;  // over tokens
    float grad_norm_squared;
  };

  RecomputeLevel recompute_level;
  Tensor step_stats;
  GraphId first_micro_step;   // forward and backward for the first of several micro-batches
  GraphId middle_micro_step;  // accumulates gradients; recorded only with `use_gradient_accumulation`
  GraphId single_micro_step;  // first_micro_step plus gradient reduction across ranks, for a batch of one micro-batch
  GraphId last_micro_step;    // middle_micro_step plus gradient reduction across ranks
  GraphId optimizer_step;     // with FP8 and gradient compression, the reduction is here instead
  GraphId eval_loss;          // computes only the loss, without dropout
  OptimizerSharding sharding;
  AdamMoments moments;
  Tensor error_feedback;  // absent without 1-bit gradient compression
  std::optional<Fp8Scales> fp8_scales;
  GraphId update_fp8_scales;  // FP8 only: run once before the first step, and after each step's micro-steps
  std::optional<EmaState> ema;

  TrainingProgram(const ModelConfig& config, const MicroBatchConfig& micro_batch, bool use_gradient_accumulation,
                  u64 seed);

  /// Returns the graph for micro-batch `index` of `micro_batch_count`.
  [[nodiscard]] GraphId get_micro_step_graph(i64 index, i64 micro_batch_count) const;

  /// Returns the graphs of one training step in execution order, without the EMA update.
  [[nodiscard]] std::vector<GraphId> get_training_step_graphs(i64 micro_batch_count) const;

  /// Returns the mean number of bytes that a rank sends per training step.
  [[nodiscard]] i64 count_bytes_sent() const;

  void enable_ema();
};

struct LogitsProgram : ModelProgram {
  Tensor logits;  // fp32 [batch_size * seq_len, padded vocab_size]
  GraphId forward;

  LogitsProgram(const ModelConfig& config, const MicroBatchConfig& micro_batch, u64 seed);
};

}  // namespace kiln
