// Resolves the user's training options into a complete config, and checks a resumed run against its saved config.
#pragma once

#include "checkpoint/run_directory.hpp"
#include "train/train_settings.hpp"
#include "train/trainer.hpp"

namespace kiln {

/// The training config with all defaults resolved.
struct ResolvedTrainConfig {
  BatchShape batch_shape;
  OptimizerSettings optimizer_settings;
  i64 eval_interval = 0;
  OptionValues options;  // Options that reproduce this config, even if kiln's defaults change.
};

/// Resolves the defaults. Throws if the settings conflict with each other or with those of `saved_run`.
ResolvedTrainConfig resolve_train_config(const TrainSettings& settings, const Model& model, i64 sequences_per_epoch,
                                         const std::optional<SavedRun>& saved_run);

}  // namespace kiln
