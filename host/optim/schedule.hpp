// Batch size and optimizer hyperparameter schedules. Each is a pure function of the step number, which starts at 1.
#pragma once

#include "abi/common.h"

namespace kiln {

enum class LrSchedule { cosine, linear, constant, wsd };

/// Scales the learning rate by (current / final batch size) to the power of 0, 1/2 or 1.
enum class LrBatchScaling { none, sqrt, linear };

/// With `muon`, Muon updates the linear weights and AdamW the other parameters.
enum class OptimizerKind { adamw, muon };

/// Increases the batch size from `initial_batch_size` to `batch_size` in equal stages over `warmup_steps` steps.
struct BatchSizeSchedule {
  i64 batch_size = 1;
  i64 initial_batch_size = 1;
  i64 warmup_steps = 0;

  [[nodiscard]] i64 get_batch_size(i64 step) const {
    return count_sequences_through(step) - count_sequences_through(step - 1);
  }

  /// Returns the total number of sequences in steps 1 to `step`.
  [[nodiscard]] i64 count_sequences_through(i64 step) const;

  /// Returns the minimum number of steps that consume at least `sequence_count` sequences.
  [[nodiscard]] i64 compute_step_count(i64 sequence_count) const;
};

struct OptimizerSettings {
  i64 total_steps = 0;
  i64 warmup_steps = 0;
  double learning_rate = 0;
  double min_learning_rate = 0;
  LrSchedule lr_schedule = LrSchedule::cosine;
  i64 decay_steps = 0;  // wsd only: the learning rate stays at its peak until this many steps remain
  float beta1 = 0.9F;
  float beta2 = 0.95F;
  float epsilon = 1e-8F;
  float weight_decay = 0.1F;  // applied to matrices only
  float max_grad_norm = 1;
  OptimizerKind kind = OptimizerKind::adamw;
  double muon_learning_rate = 0.02;  // peak value; follows the same schedule as learning_rate
  float muon_momentum = 0.95F;
  BatchSizeSchedule batch_size_schedule;
  LrBatchScaling lr_batch_scaling = LrBatchScaling::none;
  double ema_decay = 0;  // decay of the EMA of the weights; 0 disables it

  /// Linear warmup to `learning_rate` at step `warmup_steps`, then decay to `min_learning_rate` at step `total_steps`.
  [[nodiscard]] double get_learning_rate(i64 step) const;

  /// Returns a StepState with the optimizer's fields set for `step`.
  [[nodiscard]] StepState make_step_state(i64 step) const;

  /// Returns the coefficient of the current weights in the EMA update, with Adam-style bias correction.
  [[nodiscard]] float get_ema_update_rate(i64 step) const;
};

}  // namespace kiln
