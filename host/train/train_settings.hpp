#pragma once

#include <set>

#include "base/option_table.hpp"
#include "data/data_settings.hpp"
#include "optim/schedule.hpp"
#include "runtime/batch_shape.hpp"

namespace kiln {

/// Kernel hot reloading and the profiler capture range.
struct TrainingHookSettings {
  bool watch_kernels = false;
  double watch_timeout_seconds = 60;  // Timeout for checking one kernel edit.
  i64 capture_start_step = 0;         // First step of the profiler capture range. 0 disables it.
  i64 capture_step_count = 1;
};

/// Training options as the user set them. resolve_train_config fills in the unset optionals. Intervals are in steps.
struct TrainSettings {
  std::string model = "tiny";
  std::vector<std::string> data_paths;  // Empty: train on the built-in corpus.
  std::vector<std::string> validation_paths;
  DataSettings data_settings;
  std::string tokenizer;
  fs::path output_directory;
  bool overwrite = false;
  bool resume = false;
  BatchShape batch_shape;
  i64 seed = 1;

  std::optional<i64> total_steps, total_tokens;  // Training duration. At most one of these three is set.
  std::optional<double> epoch_count;
  OptimizerSettings optimizer_settings;
  std::optional<double> learning_rate, min_learning_rate, muon_learning_rate;
  std::optional<i64> warmup_steps, decay_steps, initial_batch_size;

  std::optional<i64> eval_interval;  // 0: validate only after the last step.
  std::optional<i64> eval_token_count;
  i64 early_stopping_patience = 0;  // In evaluations. 0 disables it.

  i64 checkpoint_interval = 0;
  double checkpoint_period_minutes = 10;
  i64 keep_checkpoint_count = 3;

  i64 sample_interval = 0;
  i64 sample_token_count = 200;
  std::string sample_prompt;
  bool tensorboard = false;

  TrainingHookSettings hooks;

  OptionValues explicit_options;           // The non-transient options as the user typed them.
  std::set<std::string> per_rank_options;  // The keys of the options that may differ between ranks.
};

}  // namespace kiln
