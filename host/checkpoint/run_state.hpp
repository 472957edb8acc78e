// A run's config and progress: the contents of run.json, and of state.json in each checkpoint.
#pragma once

#include "abi/common.h"
#include "base/option_table.hpp"
#include "base/os/files.hpp"

namespace kiln {

/// The learning rate, Adam's bias corrections, dropout masks and data position are derived from the options and `step`.
struct TrainingProgress {
  i64 step = 0;
  double loss = 0;
  double learning_rate = 0;
  double elapsed_seconds = 0;
  i64 consecutive_skipped_steps = 0;
  std::optional<double> validation_loss, best_validation_loss;
  i64 best_step = 0;
  i64 evals_without_improvement = 0;  // validations since `best_step`
};

struct RunState {
  OptionValues options;        // explicit options, and the defaults that affect the result
  fs::path working_directory;  // base directory of relative paths in `options`
  std::string training_data_fingerprint, validation_data_fingerprint;  // from TokenDataset::compute_fingerprint
  std::string numerics_description;  // settings that affect rounding: device, precision and micro-batch size
  TrainingProgress progress;

  /// Returns the saved values of the option `key`, separated by spaces, or "unset".
  [[nodiscard]] std::string format_option(const std::string& key) const;
};

std::string serialize_run_state(const RunState& state);

RunState read_run_state(const fs::path& path);

/// Returns whether `path` is a run state file written by kiln, even a truncated one, by its "working_folder" key.
bool is_run_state_file(const fs::path& path);

/// Maps a file name to its checksum.
using FileChecksums = std::map<std::string, std::string>;

/// Writes checksums.json with the format version and the checksum of every file in `directory`. Files listed in
/// `precomputed` are not read.
void write_checksums(const fs::path& directory, const FileChecksums& precomputed);

/// Verifies `directory` against its checksums.json. Returns a description of the corruption, or nullopt if there is
/// none. Throws for an unsupported format version, which is not corruption.
std::optional<std::string> verify_checksums(const fs::path& directory);

}  // namespace kiln
