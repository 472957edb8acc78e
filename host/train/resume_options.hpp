// Applies the options of a saved run to the command that resumes it.
#pragma once

#include "checkpoint/run_directory.hpp"
#include "train/train_settings.hpp"

namespace kiln {

/// Returns the policy that --resume and --overwrite select. Rejects the combination of both.
RunDirectory::ExistingRunPolicy get_existing_run_policy(const TrainSettings& settings);

/// Returns the options of `saved_run` that still apply, given those specified in `table`.
OptionValues get_inherited_options(const SavedRun& saved_run, const OptionTable& table, i64 world_size);

/// If `run_directory` contains a run to resume, applies its saved options as defaults. Then stores the specified
/// option values in `settings`.
void inherit_options(OptionTable& table, TrainSettings& settings, const RunDirectory& run_directory, i64 world_size);

}  // namespace kiln
