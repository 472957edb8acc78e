#pragma once

#include "data/batches.hpp"
#include "train/train_config.hpp"

namespace kiln {

struct TrainingData {
  TokenDataset training, validation;
};

/// The inputs that are loaded and validated before a device is opened.
struct TrainingInputs {
  Model model;
  std::shared_ptr<const Tokenizer> tokenizer;
  TrainingData data;
  ShuffledSequenceSampler sampler;
  ResolvedTrainConfig train_config;
  RunState run_state;
};

/// Opens the checkpoint's model when resuming, because the original --model may no longer exist. Otherwise opens
/// `settings.model`.
Model open_initial_model(const TrainSettings& settings, const std::optional<SavedRun>& saved_run);

TrainingInputs load_training_inputs(const TrainSettings& settings, const std::optional<SavedRun>& saved_run);

/// Throws unless all ranks have the same options, model config and data. Paths and devices may differ between
/// machines, so the model config and dataset fingerprints are compared instead of those options.
void check_inputs_match_across_ranks(const TrainingInputs& inputs, const std::set<std::string>& per_rank_options,
                                     ProcessGroup& process_group);

}  // namespace kiln
