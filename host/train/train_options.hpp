// The declarations of the training options, with the flags that say how a run saves and resumes each.
#pragma once

#include "train/train_settings.hpp"

namespace kiln {

void add_train_options(OptionTable& options, TrainSettings& settings);

// The training options that other commands take too.
void add_model_option(OptionTable& options, std::string& model);
void add_shape_options(OptionTable& options, BatchShape& shape,
                       const std::string& batch_help = "Global batch size in sequences");
const Option& add_optimizer_option(OptionTable& options, OptimizerKind& optimizer_kind);

}  // namespace kiln
