#include "train/train_config.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "train/train_options.hpp"

namespace kiln {
namespace {

constexpr i64 kDefaultSteps = 1000;
constexpr i64 kFineTuningEpochs = 3;
constexpr i64 kMinStepsPerEpoch = 16;
constexpr i64 kDefaultEvalInterval = 250;
constexpr double kMaxSequenceCount = 1e15;

i64 resolve_total_steps(const TrainSettings& settings, const BatchSizeSchedule& batch_size_schedule, i64 seq_len,
                        i64 sequences_per_epoch, bool is_fine_tuning) {
  if (int{settings.total_steps.has_value()} + int{settings.total_tokens.has_value()} +
          int{settings.epoch_count.has_value()} >
      1) {
    throw_invalid_input("--steps, --tokens and --epochs each set the training duration; use one of them");
  }
  if (settings.total_steps) return *settings.total_steps;
  if (settings.total_tokens) return batch_size_schedule.compute_step_count(ceil_div(*settings.total_tokens, seq_len));
  if (settings.epoch_count) {
    const double sequence_count = std::ceil(*settings.epoch_count * static_cast<double>(sequences_per_epoch));
    if (sequence_count > kMaxSequenceCount)
      throw_invalid_input("--epochs is {}, which exceeds the limit of {} sequences", *settings.epoch_count,
                          kMaxSequenceCount);
    return batch_size_schedule.compute_step_count(static_cast<i64>(sequence_count));
  }
  // A pretrained model quickly overfits a small dataset, so fine-tuning defaults to at most kFineTuningEpochs.
  return is_fine_tuning
             ? std::min(kDefaultSteps, batch_size_schedule.compute_step_count(kFineTuningEpochs * sequences_per_epoch))
             : kDefaultSteps;
}

/// Returns `settings` with the values that `train_config` resolved.
TrainSettings fill_resolved_values(TrainSettings settings, const ResolvedTrainConfig& train_config) {
  const OptimizerSettings& optimizer_settings = train_config.optimizer_settings;
  settings.batch_shape = train_config.batch_shape;
  settings.total_steps = optimizer_settings.total_steps;
  settings.learning_rate = optimizer_settings.learning_rate;
  settings.min_learning_rate = optimizer_settings.min_learning_rate;
  settings.muon_learning_rate = optimizer_settings.muon_learning_rate;
  settings.warmup_steps = optimizer_settings.warmup_steps;
  settings.decay_steps = optimizer_settings.decay_steps;
  settings.initial_batch_size = optimizer_settings.batch_size_schedule.initial_batch_size;
  settings.eval_interval = train_config.eval_interval;
  return settings;
}

void check_options_match_saved(const OptionTable& resolved_options, const RunState& saved_state) {
  std::vector<std::string> conflicts;
  for (const auto& [key, values] : resolved_options.format_values(Option::fixed_on_resume)) {
    if (values.front() == saved_state.format_option(key)) continue;
    // If `saved_state` lacks this dependent option, its parent option differs; report only that conflict.
    if (!resolved_options.find_option(key)->parent_key.empty() && !saved_state.options.contains(key)) continue;
    conflicts.push_back(
        fmt::format("--{} is {}, but the run has {}", key, values.front(), saved_state.format_option(key)));
  }
  if (!conflicts.empty()) {
    throw_invalid_input("cannot resume: {}; omit the conflicting options, or start a new run",
                        fmt::join(conflicts, "; "));
  }
}

/// The total step count may change on resume, unless that would change the learning rate of completed steps.
void check_lr_history_unchanged(const OptimizerSettings& optimizer_settings, const RunState& saved_state) {
  const TrainingProgress& progress = saved_state.progress;
  if (optimizer_settings.total_steps < progress.step) {
    throw_invalid_input("cannot resume: --steps is {}, but the run has already completed {} steps",
                        optimizer_settings.total_steps, progress.step);
  }
  if (progress.step == 0 || std::abs(optimizer_settings.get_learning_rate(progress.step) - progress.learning_rate) <=
                                1e-12 * progress.learning_rate)
    return;
  const bool has_same_total_steps =
      std::to_string(optimizer_settings.total_steps) == saved_state.format_option("steps");
  const std::string option_name = has_same_total_steps ? "decay-steps" : "steps";
  throw_invalid_input(
      "cannot resume: --{} is {}, but the run has {}, and the change would alter the learning rate of completed steps; "
      "omit the option, or start a new run with this one as --model",
      option_name, has_same_total_steps ? optimizer_settings.decay_steps : optimizer_settings.total_steps,
      saved_state.format_option(option_name));
}

void validate_optimizer_settings(const OptimizerSettings& optimizer_settings) {
  if (optimizer_settings.min_learning_rate > optimizer_settings.learning_rate) {
    throw_invalid_input("--min-lr is {}, but must not exceed the peak learning rate {}",
                        optimizer_settings.min_learning_rate, optimizer_settings.learning_rate);
  }
  if (optimizer_settings.kind == OptimizerKind::muon && optimizer_settings.learning_rate == 0)
    throw_invalid_input("--lr is 0, but Muon's learning rate follows the --lr schedule; use a positive value");
  const BatchSizeSchedule& batch_size_schedule = optimizer_settings.batch_size_schedule;
  if (batch_size_schedule.initial_batch_size > batch_size_schedule.batch_size) {
    throw_invalid_input("--start-batch is {}, but must not exceed --batch {}", batch_size_schedule.initial_batch_size,
                        batch_size_schedule.batch_size);
  }
  if (batch_size_schedule.warmup_steps == 0 &&
      (batch_size_schedule.initial_batch_size < batch_size_schedule.batch_size ||
       optimizer_settings.lr_batch_scaling != LrBatchScaling::none)) {
    throw_invalid_input(
        "--start-batch and --scale-lr configure the batch size warmup; set its step count with --batch-warmup");
  }
  if (optimizer_settings.decay_steps > 0 && optimizer_settings.lr_schedule != LrSchedule::wsd)
    throw_invalid_input("--decay-steps needs --schedule wsd");
}

}  // namespace

ResolvedTrainConfig resolve_train_config(const TrainSettings& settings, const Model& model, i64 sequences_per_epoch,
                                         const std::optional<SavedRun>& saved_run) {
  const bool is_fine_tuning = model.weights != nullptr;
  ResolvedTrainConfig train_config{settings.batch_shape.resolve_for_model(model.config), settings.optimizer_settings};
  if (is_fine_tuning && !settings.explicit_options.contains("batch") && !settings.initial_batch_size) {
    // Reduce the default batch size for a small dataset, whose epochs would otherwise last only one or two steps.
    train_config.batch_shape.batch_size =
        std::clamp<i64>(sequences_per_epoch / kMinStepsPerEpoch, 1, train_config.batch_shape.batch_size);
  }
  OptimizerSettings& optimizer_settings = train_config.optimizer_settings;
  BatchSizeSchedule& batch_size_schedule = optimizer_settings.batch_size_schedule;
  batch_size_schedule.batch_size = train_config.batch_shape.batch_size;
  batch_size_schedule.initial_batch_size = settings.initial_batch_size.value_or(
      batch_size_schedule.warmup_steps > 0 ? ceil_div(batch_size_schedule.batch_size, 8)
                                           : batch_size_schedule.batch_size);
  optimizer_settings.total_steps = resolve_total_steps(settings, batch_size_schedule, train_config.batch_shape.seq_len,
                                                       sequences_per_epoch, is_fine_tuning);

  // GPT-3 used a learning rate of 6e-4 at hidden size 768, and roughly inversely proportional values for wider models.
  // Fine-tuning uses one tenth of that.
  const double pretraining_learning_rate = std::min(2e-3, 6e-4 * 768 / static_cast<double>(model.config.hidden_size));
  optimizer_settings.learning_rate =
      settings.learning_rate.value_or(is_fine_tuning ? pretraining_learning_rate / 10 : pretraining_learning_rate);
  optimizer_settings.muon_learning_rate = settings.muon_learning_rate.value_or(
      is_fine_tuning ? optimizer_settings.muon_learning_rate / 10 : optimizer_settings.muon_learning_rate);
  optimizer_settings.min_learning_rate = settings.min_learning_rate.value_or(optimizer_settings.learning_rate / 10);
  optimizer_settings.warmup_steps =
      settings.warmup_steps.value_or(std::min<i64>(optimizer_settings.total_steps / 10, 700));
  optimizer_settings.decay_steps = settings.decay_steps.value_or(
      optimizer_settings.lr_schedule == LrSchedule::wsd ? ceil_div(optimizer_settings.total_steps, 5) : 0);
  train_config.eval_interval = settings.eval_interval.value_or(
      is_fine_tuning ? std::clamp<i64>(optimizer_settings.total_steps / 10, 10, kDefaultEvalInterval)
                     : kDefaultEvalInterval);

  TrainSettings resolved_settings = fill_resolved_values(settings, train_config);
  OptionTable resolved_options;
  add_train_options(resolved_options, resolved_settings);
  if (saved_run) {
    check_options_match_saved(resolved_options, saved_run->state);
    check_lr_history_unchanged(optimizer_settings, saved_run->state);
  }
  validate_optimizer_settings(optimizer_settings);
  if (optimizer_settings.kind != OptimizerKind::muon &&
      (settings.muon_learning_rate || settings.explicit_options.contains("muon-momentum")))
    throw_invalid_input("--muon-lr and --muon-momentum need --optimizer muon");
  if (settings.early_stopping_patience > 0 && train_config.eval_interval == 0)
    throw_invalid_input("--patience needs periodic validation; set --eval-every above 0");

  train_config.options = resolved_options.format_values(Option::fixed_on_resume | Option::saved_with_default);
  train_config.options.insert(settings.explicit_options.begin(), settings.explicit_options.end());
  return train_config;
}

}  // namespace kiln
