#pragma once

#include "checkpoint/run_state.hpp"
#include "formats/tensorboard.hpp"

namespace kiln {

constexpr const char* kRunFileName = "run.json";
constexpr const char* kModelDirectoryName = "model";
constexpr const char* kCheckpointsDirectoryName = "checkpoints";

/// Returns whether `name` is a top-level file or directory that a run writes in its run directory.
bool is_run_entry_name(const fs::path& name);

/// For a run directory, returns its model directory, or its latest checkpoint if the run has not finished. Returns any
/// other `directory` unchanged.
fs::path resolve_model_directory(const fs::path& directory);

/// The saved state from which a run resumes.
struct SavedRun {
  RunState state;
  fs::path checkpoint_directory;                              // empty if stopped before the first checkpoint
  fs::file_time_type start_time = fs::file_time_type::max();  // of the last start or resume; max() if unknown
};

/// A run's output directory: config, logs, checkpoints and final model. It is locked by one process at a time.
class RunDirectory {
 public:
  /// What to do if the directory already contains a run. `inspect` loads the same state as `resume` but does not
  /// acquire the lock, so `begin_run` must not be called afterwards.
  enum class ExistingRunPolicy { reject, overwrite, resume, inspect };

  /// An empty `path` selects a new directory under runs/ or, when resuming, the latest one. No run data is written
  /// until `begin_run`.
  RunDirectory(fs::path path, ExistingRunPolicy policy);

  /// For a rank that does not write the directory: only loads the state at `resume_path`, which is the writing rank's
  /// `get_resume_path()`.
  explicit RunDirectory(const fs::path& resume_path);

  /// Returns the checkpoint directory or run.json from which `get_saved_run()` was loaded; empty if there is none.
  [[nodiscard]] fs::path get_resume_path() const;

  /// When resuming, returns the latest valid checkpoint, or else only the config. Nullopt if the directory has no run.
  [[nodiscard]] const std::optional<SavedRun>& get_saved_run() const { return saved_run_; }

  /// Clears all output later than `state` and opens the logs. `input_paths` are the initial model and tokenizer.
  /// Keeps a previous run's model directory if it contains one of them, and throws if a checkpoint does.
  void begin_run(const RunState& state, const std::vector<fs::path>& input_paths, bool enable_tensorboard);

  void log_metrics(const StepMetrics& metrics);
  void log_sample(const Sample& sample);

  /// Calls `write_files` on a temporary directory, syncs the files, then renames each into `get_model_directory()`.
  /// Other files in that directory are kept.
  void save_model(const std::function<void(const fs::path&)>& write_files) const;

  /// Like `save_model`, but adds `state` and renames the whole directory atomically. Then deletes all checkpoints
  /// except the last `keep_count` and the best. May run on another thread concurrently with logging.
  void save_checkpoint(const RunState& state, i64 keep_count,
                       const std::function<FileChecksums(const fs::path&)>& write_files) const;

  /// Returns the steps of the existing checkpoints in ascending order.
  [[nodiscard]] std::vector<i64> list_checkpoint_steps() const;

  [[nodiscard]] const fs::path& get_path() const { return path_; }
  [[nodiscard]] fs::path get_model_directory() const { return path_ / kModelDirectoryName; }
  [[nodiscard]] fs::path get_checkpoint_directory(i64 step) const;

 private:
  /// Returns whether the directory contains a kiln run. Throws if a new run would overwrite files kiln did not write.
  [[nodiscard]] bool contains_run() const;
  void acquire_lock();
  [[nodiscard]] SavedRun find_saved_run() const;
  void clean_up_after_step(i64 step) const;
  void remove_previous_run(const std::vector<fs::path>& input_paths) const;

  fs::path path_;
  ExistingRunPolicy policy_;
  std::shared_ptr<std::FILE> lock_;
  std::optional<SavedRun> saved_run_;
  std::optional<StepLog> metrics_log_, samples_log_;
  std::optional<EventFile> event_file_;
};

}  // namespace kiln
