#pragma once

#include "train/train_config.hpp"

namespace kiln {

/// Generates a continuation of `settings.sample_prompt` with the trainer's current weights. Uses only the device
/// memory that training leaves free.
std::string generate_sample_text(const Device& device, const Trainer& trainer, const ModelConfig& config,
                                 const Tokenizer& tokenizer, const TrainSettings& settings);

}  // namespace kiln
