#pragma once

#include "data/batches.hpp"
#include "formats/metrics.hpp"
#include "optim/schedule.hpp"
#include "runtime/micro_batch_planner.hpp"
#include "runtime/model_files.hpp"

namespace kiln {

/// The result of one optimizer step, over the global batch.
struct StepResult {
  i64 step = 0;
  double loss = 0;
  double gradient_norm = 0;
  double duration_seconds = 0;
  std::optional<Fp8RetryStats> fp8_retries;
};

/// Holds a model and its optimizer state on a device, and runs training steps. Used by `train` and `bench train`.
/// In data-parallel training each rank has one Trainer, and all ranks must make the same calls in the same order.
class Trainer {
 public:
  Trainer(const Device& device, const Model& model, const BatchShape& batch_shape,
          const OptimizerSettings& optimizer_settings, u64 seed);

  /// Runs steps `first_step` to `last_step` inclusive, or until `on_step_end` returns false on any rank. On a GPU the
  /// next step is enqueued while the current one runs, so one more step may be reported after that. `get_batch`
  /// returns this rank's shard of the global batch; the shards are in rank order.
  void run_steps(i64 first_step, i64 last_step, const std::function<Batch(i64 step)>& get_batch,
                 const std::function<bool(const StepResult&)>& on_step_end);

  /// Returns the mean loss over the target tokens of `dataset` (all but the first), with dropout disabled.
  double compute_mean_loss(const TokenDataset& dataset);
  double compute_loss_sum(const TokenDataset& dataset);

  /// Runs `callback` with the EMA weights swapped in, if EMA is enabled. During the callback every rank has the
  /// complete fp32 weights (the EMA, if enabled) in its master weight buffers. Call it between steps.
  void run_with_ema_weights(const std::function<void()>& callback);

  /// Downloads all of a persistent `buffer` (such as master weights or an Adam moment), gathering it first if it is
  /// sharded, which may overwrite and zero the gradients. A rank that only takes part in the gather passes an empty
  /// `destination`. Call it between steps.
  void gather_and_download(const Tensor& buffer, std::span<float> destination) const;

  /// Throws unless the compute weights are bitwise identical on all ranks.
  void check_weights_match_across_ranks() const;

  /// Rebinds the executable to the backend's current kernels, for example after a kernel is reloaded.
  void rebind_kernels() { executable_.rebind_kernels(); }

  [[nodiscard]] const TrainingProgram& get_program() const { return training_program_; }
  [[nodiscard]] const Executable& get_executable() const { return executable_; }
  [[nodiscard]] ProcessGroup& get_process_group() const { return process_group_; }

 private:
  Trainer(const Device& device, TrainingPlan training_plan, const OptimizerSettings& optimizer_settings, u64 seed);

  /// Enqueues the micro-steps and optimizer update of `step`. The returned function waits for the step's result.
  std::function<StepResult()> enqueue_step(i64 step, const Batch& batch);
  /// Runs forward and backward on each micro-batch of `batch`, accumulating the gradients.
  void run_micro_steps(const Batch& batch, const StepState& step_state, i64 micro_batch_count);
  /// Updates the FP8 scales, and reruns the micro-steps until no tensor saturates or underflows.
  Fp8RetryStats retry_until_fp8_scales_valid(const Runnable& rerun_micro_steps, i64 step);
  /// Uploads `step_state` and the micro-batch that starts at sequence `sequence_offset` of `batch`.
  void upload_micro_batch(const Batch& batch, i64 sequence_offset, StepState step_state);

  ProcessGroup& process_group_;
  TrainingProgram training_program_;
  Executable executable_;
  OptimizerSettings optimizer_settings_;
  u64 seed_;
  bool is_async_;  // The host enqueues a step while the previous one runs. GPU only.
  // Host staging copy of the input buffer: step state, tokens, targets, and the token indices sorted by token ID.
  std::vector<i32> host_input_buffer_;
};

}  // namespace kiln
