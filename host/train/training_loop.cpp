#include "train/training_loop.hpp"

#include <cmath>
#include <limits>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "runtime/stop_signals.hpp"
#include "train/checkpointer.hpp"
#include "train/hooks/training_hooks.hpp"
#include "train/progress_display.hpp"
#include "train/sample_text.hpp"
#include "train/train_inputs.hpp"

namespace kiln {
namespace {

constexpr i64 kMaxConsecutiveSkippedSteps = 20;
constexpr i64 kSlowCpuStepThreshold = 500'000'000'000;  // In parameters * tokens per step.

/// Returns whether `step` is a multiple of `interval`. An interval of 0 means never.
bool is_interval_step(i64 step, i64 interval) { return interval > 0 && step % interval == 0; }

/// Runs the training steps of one rank, with logging, validation, checkpointing and sampling. Decisions that depend
/// on a timer or a signal are reduced across the process group, so that all ranks take the same branch.
class TrainingLoop {
 public:
  TrainingLoop(const TrainSettings& settings, TrainingInputs& inputs, const Device& device, Trainer& trainer,
               TrainingHooks& hooks, RunDirectory& run_directory)
      : settings_(settings),
        inputs_(inputs),
        optimizer_settings_(inputs.train_config.optimizer_settings),
        progress_(inputs.run_state.progress),
        device_(device),
        process_group_(*device.process_group),
        trainer_(trainer),
        hooks_(hooks),
        run_directory_(run_directory),
        progress_display_(device, trainer, optimizer_settings_.total_steps,
                          count_tokens_through_step(optimizer_settings_.total_steps)),
        elapsed_before_resume_seconds_(progress_.elapsed_seconds),
        last_snapshot_step_(progress_.step) {
    if (settings.keep_checkpoint_count > 0 && process_group_.is_root()) {
      checkpointer_.emplace(device, trainer, inputs.model.config, inputs.tokenizer.get(), run_directory,
                            settings.keep_checkpoint_count);
    }
  }

  /// Trains until the last step, early stopping or a stop signal, then saves the final checkpoint and model. If an
  /// exception is thrown, a deferred snapshot of the best step is still written.
  TrainSummary::StopReason run() {
    try {
      run_until_stopped();
      finalize_training();
    } catch (...) {
      if (is_best_checkpoint_deferred_) checkpointer_->start_write();
      throw;
    }
    if (progress_.step == optimizer_settings_.total_steps) return TrainSummary::completed;
    return should_stop_early() ? TrainSummary::early_stopped : TrainSummary::interrupted;
  }

 private:
  /// Returns the number of tokens in the batches of steps 1 to `step`.
  [[nodiscard]] i64 count_tokens_through_step(i64 step) const {
    return optimizer_settings_.batch_size_schedule.count_sequences_through(step) *
           inputs_.train_config.batch_shape.seq_len;
  }
  [[nodiscard]] bool should_stop_early() const {
    return settings_.early_stopping_patience > 0 &&
           progress_.evals_without_improvement >= settings_.early_stopping_patience;
  }

  void run_until_stopped() {
    while (progress_.step < optimizer_settings_.total_steps && !should_stop_early()) {
      run_until_next_interval_step();
      maybe_snapshot_checkpoint(should_checkpoint());
      if (process_group_.all_reduce_any(is_stop_requested()))
        return progress_display_.log_message("stopping and saving");
      if (is_interval_step(progress_.step, settings_.sample_interval)) generate_sample();
    }
  }

  /// Runs steps up to the next validation, checkpoint or sampling step, so that the trainer can enqueue each step
  /// while the previous one runs. Returns earlier on a stop signal or when a timed checkpoint is due.
  void run_until_next_interval_step() {
    i64 last_step = optimizer_settings_.total_steps;
    for (const i64 interval :
         {inputs_.train_config.eval_interval, settings_.checkpoint_interval, settings_.sample_interval}) {
      if (interval > 0) last_step = std::min(last_step, round_up(progress_.step + 1, interval));
    }
    const BatchSizeSchedule& batch_size_schedule = optimizer_settings_.batch_size_schedule;
    trainer_.run_steps(
        progress_.step + 1, last_step,
        [&](i64 step) {
          hooks_.before_step(step);
          const auto [offset, count] = process_group_.get_shard(batch_size_schedule.get_batch_size(step));
          return inputs_.sampler.get_batch(batch_size_schedule.count_sequences_through(step - 1) + offset, count);
        },
        [&](const StepResult& result) {
          hooks_.after_step(result);
          process_step_result(result);
          return !is_stop_requested() && !is_timed_checkpoint_due();
        });
  }

  /// Updates the training progress, runs validation if it is due, and logs the metrics. Throws if training diverged.
  void process_step_result(const StepResult& result) {
    const i64 batch_size = optimizer_settings_.batch_size_schedule.get_batch_size(result.step);
    StepMetrics metrics{
        .step = result.step,
        .loss = result.loss,
        .learning_rate = optimizer_settings_.get_learning_rate(result.step),
        .gradient_norm = result.gradient_norm,
        .batch_size = batch_size,
        .cumulative_token_count = count_tokens_through_step(result.step),
        .tokens_per_second =
            static_cast<double>(batch_size * inputs_.train_config.batch_shape.seq_len) / result.duration_seconds,
        .fp8_retries = result.fp8_retries};
    // A finite loss and gradient show that the snapshot of an earlier step is valid, so its write can start. A
    // deferred snapshot of the best step is written once it can no longer be deferred.
    if (checkpointer_ && (is_best_checkpoint_deferred_ ? !can_defer_best_checkpoint() : !metrics.is_skipped())) {
      checkpointer_->start_write();
      is_best_checkpoint_deferred_ = false;
    }
    progress_.step = metrics.step;
    progress_.loss = metrics.loss;
    progress_.learning_rate = metrics.learning_rate;
    progress_.consecutive_skipped_steps = metrics.is_skipped() ? progress_.consecutive_skipped_steps + 1 : 0;
    if (inputs_.data.validation.size() > 0 && (result.step == optimizer_settings_.total_steps ||
                                               is_interval_step(result.step, inputs_.train_config.eval_interval))) {
      metrics.validation_loss = run_validation();
    }
    progress_.elapsed_seconds = metrics.elapsed_seconds =
        elapsed_before_resume_seconds_ + run_stopwatch_.get_elapsed_seconds();

    if (process_group_.is_root()) run_directory_.log_metrics(metrics);
    progress_display_.log_step(
        metrics,
        inputs_.sampler.get_epoch(optimizer_settings_.batch_size_schedule.count_sequences_through(result.step) - 1) +
            1);
    if (metrics.validation_loss) progress_display_.log_validation(progress_);
    log_checkpoint_result(false);
    if (metrics.is_skipped()) {
      progress_display_.log_message(
          fmt::format("step {}: the loss or gradient is not finite, so the update was skipped", result.step));
    }
    if (progress_.consecutive_skipped_steps >= kMaxConsecutiveSkippedSteps) {
      throw_runtime_error("training diverged: {} consecutive optimizer steps were skipped; try a lower --lr",
                          progress_.consecutive_skipped_steps);
    }
  }

  /// Returns the validation loss, computed with the EMA weights if enabled, and updates the early stopping state.
  double run_validation() {
    double validation_loss = 0;
    trainer_.run_with_ema_weights([&] { validation_loss = trainer_.compute_mean_loss(inputs_.data.validation); });
    progress_.validation_loss = validation_loss;
    ++progress_.evals_without_improvement;
    if (validation_loss < progress_.best_validation_loss.value_or(std::numeric_limits<double>::infinity())) {
      progress_.best_validation_loss = validation_loss;
      progress_.best_step = progress_.step;
      progress_.evals_without_improvement = 0;
    }
    return validation_loss;
  }

  /// Generates and logs a text sample on rank 0. All ranks must call this.
  void generate_sample() {
    Sample sample{progress_.step, settings_.sample_prompt};
    trainer_.run_with_ema_weights([&] {
      if (!process_group_.is_root()) return;
      try {
        sample.text = generate_sample_text(device_, trainer_, inputs_.model.config, *inputs_.tokenizer, settings_);
        run_directory_.log_sample(sample);
        progress_display_.log_sample(sample);
      } catch (const Error& error) {
        // Not fatal to training.
        progress_display_.log_message(
            fmt::format("cannot generate a sample at step {}: {}", sample.step, error.what()));
      }
    });
  }

  [[nodiscard]] bool has_checkpoint_period_elapsed() const {
    return checkpoint_stopwatch_.get_elapsed_seconds() > 60 * settings_.checkpoint_period_minutes;
  }

  [[nodiscard]] bool is_timed_checkpoint_due() const {
    return checkpointer_ && checkpointer_->is_idle() && progress_.consecutive_skipped_steps == 0 &&
           settings_.checkpoint_period_minutes > 0 && has_checkpoint_period_elapsed();
  }

  /// Returns whether the best step's snapshot can stay in host memory for now. The validation loss can improve
  /// faster than checkpoints can be written, so each new best replaces the snapshot, and it is written only when a
  /// step-based or timed checkpoint is about to need the buffer. With --checkpoint-minutes 0 it is never deferred.
  [[nodiscard]] bool can_defer_best_checkpoint() const {
    const i64 checkpoint_interval = settings_.checkpoint_interval;
    const i64 eval_interval = inputs_.train_config.eval_interval;
    return !has_checkpoint_period_elapsed() && eval_interval > 0 &&
           (checkpoint_interval == 0 ||
            round_up(progress_.step, checkpoint_interval) > round_up(progress_.step + 1, eval_interval));
  }

  /// Returns whether the current step needs a checkpoint. Always false on ranks other than 0.
  [[nodiscard]] bool should_checkpoint() const {
    if (!checkpointer_ || (checkpointer_->has_pending_snapshot() && !is_best_checkpoint_deferred_)) return false;
    return progress_.best_step == progress_.step || is_interval_step(progress_.step, settings_.checkpoint_interval) ||
           is_timed_checkpoint_due();
  }

  /// Copies the training state to host memory if rank 0 requests it. All ranks must call this.
  void maybe_snapshot_checkpoint(bool is_requested_by_root) {
    if (!process_group_.all_reduce_any(is_requested_by_root)) return;
    if (!process_group_.is_root()) return send_checkpoint_shards(trainer_);
    is_best_checkpoint_deferred_ = false;
    checkpointer_->create_snapshot(inputs_.run_state);
    log_checkpoint_result(false);
    last_snapshot_step_ = progress_.step;
    is_best_checkpoint_deferred_ = progress_.best_step == progress_.step && can_defer_best_checkpoint();
    if (!is_best_checkpoint_deferred_) checkpoint_stopwatch_.restart();
  }

  void log_checkpoint_result(bool blocking) {
    if (!checkpointer_) return;
    if (const auto message = checkpointer_->poll_result(blocking)) progress_display_.log_message(*message);
  }

  /// Checks the final weights, then writes the final checkpoint and the model.
  void finalize_training() {
    // No later step can detect non-finite weights from the last update, so compute the loss of one sequence.
    const TokenDataset first_sequence = inputs_.data.training.slice(0, inputs_.train_config.batch_shape.seq_len + 1);
    if (!std::isfinite(trainer_.compute_loss_sum(first_sequence)) || progress_.consecutive_skipped_steps > 1) {
      throw_runtime_error(
          "training diverged: the weights of step {} give a non-finite loss or gradient, and were not saved; try a "
          "lower --lr",
          progress_.step);
    }
    trainer_.check_weights_match_across_ranks();
    if (process_group_.get_world_size() > 1)
      progress_display_.log_message(
          fmt::format("the weights are identical on all {} ranks", process_group_.get_world_size()));
    if (checkpointer_) checkpointer_->start_write();
    maybe_snapshot_checkpoint(checkpointer_ && last_snapshot_step_ < progress_.step);
    if (checkpointer_) checkpointer_->start_write();
    log_checkpoint_result(true);
    trainer_.run_with_ema_weights([&] {
      if (!process_group_.is_root()) return;
      run_directory_.save_model([&](const fs::path& temporary_directory) {
        save_model(temporary_directory, inputs_.model.config, trainer_.get_program().parameters,
                   trainer_.get_executable(), inputs_.tokenizer.get());
      });
    });
  }

  const TrainSettings& settings_;
  const TrainingInputs& inputs_;
  const OptimizerSettings& optimizer_settings_;
  TrainingProgress& progress_;
  const Device& device_;
  ProcessGroup& process_group_;
  Trainer& trainer_;
  TrainingHooks& hooks_;
  RunDirectory& run_directory_;
  ProgressDisplay progress_display_;
  std::optional<Checkpointer> checkpointer_;
  // Started when this process began training, and at the last non-deferred snapshot.
  Stopwatch run_stopwatch_, checkpoint_stopwatch_;
  double elapsed_before_resume_seconds_;
  i64 last_snapshot_step_;
  // The snapshot in `checkpointer_` is of the best step, and its write is deferred.
  bool is_best_checkpoint_deferred_ = false;
};

/// Returns the model and tokenizer paths that the run reads, which must survive when an earlier run is overwritten.
std::vector<fs::path> list_source_paths(const TrainSettings& settings, const TrainingInputs& inputs) {
  std::vector<fs::path> source_paths = {settings.model, inputs.model.directory, settings.tokenizer};
  // --tokenizer can name a run directory, which resolves to its model subdirectory.
  if (!settings.tokenizer.empty()) source_paths.push_back(fs::path(settings.tokenizer) / kModelDirectoryName);
  return source_paths;
}

void log_run_config(const TrainingInputs& inputs, const Device& device, const Trainer& trainer,
                    const RunDirectory& run_directory) {
  const ResolvedTrainConfig& train_config = inputs.train_config;
  const i64 micro_batch_size = trainer.get_program().batch_inputs.batch_size;
  log_info("model    {}: {} parameters, {}", inputs.model.name,
           format_count(trainer.get_program().parameters.count_elements()),
           inputs.model.weights ? "pretrained weights" : "randomly initialized");
  log_info("data     {} training tokens, {} validation tokens", format_count(inputs.data.training.size()),
           format_count(inputs.data.validation.size()));
  const i64 local_batch_size = ceil_div(train_config.batch_shape.batch_size, device.data_parallel_config.world_size);
  log_info("batch    size {}, sequence length {}, micro-batch size {}, {}, {} of memory",
           train_config.batch_shape.batch_size, train_config.batch_shape.seq_len, micro_batch_size,
           pluralize(ceil_div(local_batch_size, micro_batch_size), "gradient accumulation step"),
           format_bytes(trainer.get_executable().get_plan().get_total_bytes()));
  if (!device.is_gpu() && train_config.batch_shape.batch_size * train_config.batch_shape.seq_len >
                              kSlowCpuStepThreshold / trainer.get_program().parameters.count_elements()) {
    log_info("         a step of this size is slow on the CPU; a smaller --batch or --seq shows progress sooner");
  }
  if (const DataParallelConfig& data_parallel_config = trainer.get_program().sharding.get_data_parallel_config();
      data_parallel_config.world_size > 1) {
    log_info("ranks    {}, with {} gradients; each rank sends {} per step", data_parallel_config.world_size,
             get_name(data_parallel_config.reduce_dtype), format_bytes(trainer.get_program().count_bytes_sent()));
  }
  if (const RecomputeLevel recompute_level = trainer.get_program().recompute_level;
      recompute_level != RecomputeLevel::none) {
    log_info("         to fit in memory, the backward pass recomputes {}", get_name(recompute_level));
  }
  if (const i64 initial_batch_size = train_config.optimizer_settings.batch_size_schedule.initial_batch_size;
      initial_batch_size < micro_batch_size) {
    log_info(
        "         the initial batch size {0} is padded to the micro-batch size {1}; --micro-batch {0} avoids the "
        "padding",
        initial_batch_size, micro_batch_size);
  }
  log_info(
      "run      {}: {}{}", run_directory.get_path().string(),
      pluralize(train_config.optimizer_settings.total_steps, "step"),
      run_directory.get_saved_run() ? fmt::format(", resuming after step {}", inputs.run_state.progress.step) : "");
  if (inputs.run_state.progress.step == train_config.optimizer_settings.total_steps) {
    log_info("         the run is complete; to train further, start a new run with this one as --model");
  } else if (run_directory.get_saved_run() &&
             run_directory.get_saved_run()->state.numerics_description != inputs.run_state.numerics_description) {
    log_info("         the run was saved with {}, so floating-point rounding will differ after resuming",
             run_directory.get_saved_run()->state.numerics_description);
  }
}

}  // namespace

TrainSummary run_training(const TrainSettings& settings, const DeviceSettings& device_settings,
                          RunDirectory& run_directory, ProcessGroup& process_group) {
  const std::optional<SavedRun>& saved_run = run_directory.get_saved_run();
  TrainingInputs inputs =
      process_group.run_local_rank_zero_first([&] { return load_training_inputs(settings, saved_run); });
  if (process_group.get_world_size() > 1)
    check_inputs_match_across_ranks(inputs, settings.per_rank_options, process_group);
  const Device device = open_device(device_settings, process_group);
  Trainer trainer(device, inputs.model, inputs.train_config.batch_shape, inputs.train_config.optimizer_settings,
                  settings.seed);
  TrainingHooks hooks(settings.hooks, device, inputs.model.config, trainer);
  if (saved_run && !saved_run->checkpoint_directory.empty())
    restore_training_state(saved_run->checkpoint_directory, trainer);
  inputs.run_state.numerics_description =
      fmt::format("kiln {}, {}, {}, {} at a time", KILN_VERSION, device.name, device.get_precision_name(),
                  pluralize(trainer.get_program().batch_inputs.batch_size, "row"));
  if (process_group.get_world_size() > 1)
    inputs.run_state.numerics_description += fmt::format(", on {} ranks", process_group.get_world_size());
  install_stop_signal_handlers(process_group.is_root() ? get_stop_message() : "");
  // All ranks must finish reading the run directory before rank 0 deletes files from it.
  process_group.barrier();
  if (process_group.is_root())
    run_directory.begin_run(inputs.run_state, list_source_paths(settings, inputs), settings.tensorboard);
  log_run_config(inputs, device, trainer, run_directory);

  TrainSummary summary;
  try {
    summary.stop_reason = TrainingLoop(settings, inputs, device, trainer, hooks, run_directory).run();
  } catch (const std::exception&) {
    if (const std::vector<i64> checkpoint_steps = run_directory.list_checkpoint_steps();
        process_group.is_root() && !checkpoint_steps.empty()) {
      log_info("the last checkpoint, {}, is intact",
               run_directory.get_checkpoint_directory(checkpoint_steps.back()).string());
    }
    throw;
  }
  summary.progress = inputs.run_state.progress;
  if (const fs::path best_checkpoint = run_directory.get_checkpoint_directory(summary.progress.best_step);
      fs::exists(best_checkpoint))
    summary.best_checkpoint = best_checkpoint;
  return summary;
}

}  // namespace kiln
