#pragma once

#include "train/train_config.hpp"

namespace kiln {

struct TrainSummary {
  enum StopReason { completed, early_stopped, interrupted };

  StopReason stop_reason = completed;
  TrainingProgress progress;
  fs::path best_checkpoint;  // Empty if the best validation step has no checkpoint.
};

/// Validates the inputs, trains the model, and writes logs, checkpoints and final weights to `run_directory`.
/// SIGINT or SIGTERM stops training early, after saving. All ranks must call this; only rank 0 writes files.
TrainSummary run_training(const TrainSettings& settings, const DeviceSettings& device_settings,
                          RunDirectory& run_directory, ProcessGroup& process_group);

}  // namespace kiln
