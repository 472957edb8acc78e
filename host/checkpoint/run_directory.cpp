#include "checkpoint/run_directory.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <tuple>

#include "base/error.hpp"
#include "formats/weights.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln {
namespace {

constexpr const char* kDefaultRunsDirectory = "runs";
constexpr const char* kLockFileName = ".lock";
constexpr const char* kUnfinishedMarkerName = ".unfinished";  // exists from start or resume until the model is saved
constexpr const char* kStateFileName = "state.json";
constexpr const char* kEventsDirectoryName = "tensorboard";
constexpr std::string_view kStepPrefix = "step-";

/// The entries that a run truncates or replaces, in addition to its checkpoints.
constexpr std::array kReplacedNames = {kRunFileName, kMetricsFileName, kSamplesFileName, kModelDirectoryName};

std::vector<fs::path> list_entries(const fs::path& directory) {
  if (!fs::is_directory(directory)) return {};
  return {fs::directory_iterator(directory), fs::directory_iterator()};
}

/// Returns the numbers N of the entries named `prefix`N, in ascending order.
std::vector<i64> list_entry_numbers(const fs::path& directory, std::string_view prefix) {
  std::vector<i64> numbers;
  for (const fs::path& entry : list_entries(directory)) {
    const std::string name = entry.filename();
    i64 number = 0;
    std::from_chars(name.data() + std::min(prefix.size(), name.size()), name.data() + name.size(), number);
    if (number > 0 && name == fmt::format("{}{}", prefix, number)) numbers.push_back(number);
  }
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

fs::path make_checkpoint_path(const fs::path& run_directory, i64 step) {
  return run_directory / kCheckpointsDirectoryName / fmt::format("{}{}", kStepPrefix, step);
}

/// Calls fsync on a file or directory.
void sync_path(const fs::path& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  // Some network file systems do not support fsync on a directory and return EINVAL.
  const std::string error = descriptor < 0 || (fsync(descriptor) != 0 && errno != EINVAL) ? get_errno_message() : "";
  close(descriptor);
  if (!error.empty()) throw_runtime_error("cannot write {}: {}", path.string(), error);
}

/// Renames `path` to a temporary name before deleting it, so that a crash cannot leave it partially deleted.
void remove_atomically(const fs::path& path) {
  const fs::path temporary_path = make_temporary_path(path);
  fs::rename(path, temporary_path);
  fs::remove_all(temporary_path);
}

bool is_within_directory(const fs::path& path, const fs::path& directory) {
  return fs::exists(path) && fs::exists(directory) &&
         (fs::canonical(path) / "").native().starts_with((fs::canonical(directory) / "").native());
}

/// False for a symlink, whose target the run must not modify.
bool is_non_symlink_directory(const fs::path& path) { return fs::is_directory(fs::symlink_status(path)); }

void write_and_sync_directory(const TemporaryPath& directory, const std::function<void(const fs::path&)>& write_files) {
  make_directories(directory.get_path());
  write_files(directory.get_path());
  for (const fs::path& file : list_files_recursively(directory.get_path())) sync_path(file);
  sync_path(directory.get_path());
}

void write_directory_atomically(const fs::path& path, const std::function<void(const fs::path&)>& write_files) {
  const TemporaryPath temporary(path);
  write_and_sync_directory(temporary, write_files);
  if (fs::is_symlink(path)) fs::remove(path);
  fs::rename(temporary.get_path(), path);
  sync_path(path.parent_path());
}

/// Renames each written file into `directory`, keeping its other files.
void replace_files_atomically(const fs::path& directory, const std::function<void(const fs::path&)>& write_files) {
  const TemporaryPath temporary(directory / kModelDirectoryName);
  write_and_sync_directory(temporary, write_files);
  std::vector<fs::path> files = list_files_recursively(temporary.get_path());
  // Rename config.json last, because its presence marks the directory as a model.
  std::partition(files.begin(), files.end(), [](const fs::path& file) { return file.filename() != kConfigFileName; });
  for (const fs::path& file : files) fs::rename(file, directory / file.filename());
  sync_path(directory);
}

/// Reads a checkpoint directory, or a run.json (config only, with the progress reset).
SavedRun read_saved_run(const fs::path& path) {
  if (path.filename() != kRunFileName) return {read_run_state(path / kStateFileName), path};
  SavedRun saved_run{read_run_state(path)};
  saved_run.state.progress = {};
  return saved_run;
}

/// Returns the most recently started or resumed run under runs/.
fs::path find_latest_run() {
  const std::vector<fs::path> files = expand_glob(fs::path(kDefaultRunsDirectory) / "*" / kRunFileName);
  if (files.empty())
    throw_invalid_input("--resume found no run under {}/; specify its directory with --out", kDefaultRunsDirectory);
  // Break timestamp ties by path length and then by path, so that runs/10 sorts after runs/9.
  const auto make_sort_key = [](const fs::path& file) {
    return std::tuple(fs::last_write_time(file), file.native().size(), file);
  };
  return std::ranges::max(files, {}, make_sort_key).parent_path();
}

}  // namespace

bool is_run_entry_name(const fs::path& name) {
  return std::ranges::count(kReplacedNames, name) > 0 || name == kCheckpointsDirectoryName ||
         name == kEventsDirectoryName;
}

fs::path resolve_model_directory(const fs::path& directory) {
  const bool has_model = fs::exists(directory / kModelDirectoryName / kConfigFileName);
  if (!has_model && fs::exists(directory / kConfigFileName)) return directory;
  const std::vector<i64> steps = list_entry_numbers(directory / kCheckpointsDirectoryName, kStepPrefix);
  if (!steps.empty() && (!has_model || fs::exists(directory / kUnfinishedMarkerName))) {
    log_info("the run {} has not finished; using its latest checkpoint, step {}", directory.string(), steps.back());
    return make_checkpoint_path(directory, steps.back());
  }
  return has_model ? directory / kModelDirectoryName : directory;
}

RunDirectory::RunDirectory(fs::path path, ExistingRunPolicy policy) : path_(std::move(path)), policy_(policy) {
  const bool is_resuming = policy == ExistingRunPolicy::resume || policy == ExistingRunPolicy::inspect;
  if (path_.empty() && is_resuming) path_ = find_latest_run();
  if (path_.empty()) return;
  if (fs::exists(path_) && !fs::is_directory(path_))
    throw_invalid_input("--out {} is a file; specify a directory", path_.string());
  if (!contains_run()) return;
  if (policy != ExistingRunPolicy::inspect) acquire_lock();
  if (!is_resuming) return;
  saved_run_ = find_saved_run();
  if (fs::exists(path_ / kRunFileName)) saved_run_->start_time = fs::last_write_time(path_ / kRunFileName);
}

RunDirectory::RunDirectory(const fs::path& resume_path) : policy_(ExistingRunPolicy::reject) {
  if (!resume_path.empty()) saved_run_ = read_saved_run(resume_path);
}

fs::path RunDirectory::get_resume_path() const {
  if (!saved_run_) return {};
  return saved_run_->checkpoint_directory.empty() ? path_ / kRunFileName : saved_run_->checkpoint_directory;
}

bool RunDirectory::contains_run() const {
  // A run writes run.json before any other output.
  const std::vector<i64> steps = list_checkpoint_steps();
  if (is_run_state_file(path_ / kRunFileName) || std::ranges::any_of(steps, [&](i64 step) {
        return is_run_state_file(get_checkpoint_directory(step) / kStateFileName);
      })) {
    return true;
  }
  const auto check_absent_or_empty = [](const fs::path& path) {
    if (!fs::exists(path) || fs::is_empty(path)) return;
    throw_invalid_input(
        "the run would overwrite {}, which was not written by a kiln run; specify another directory with --out",
        path.string());
  };
  for (const char* name : kReplacedNames) check_absent_or_empty(path_ / name);
  for (const i64 step : steps) check_absent_or_empty(get_checkpoint_directory(step));
  return false;
}

void RunDirectory::acquire_lock() {
  std::FILE* const file = std::fopen((path_ / kLockFileName).c_str(), "ae");
  if (file == nullptr) throw_invalid_input("cannot write to --out {}: {}", path_.string(), get_errno_message());
  lock_.reset(file, std::fclose);
  // The kernel releases the lock when the process exits, even after a crash.
  if (flock(fileno(file), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK)
      throw_invalid_input("--out {} is in use by another process; stop it, or specify another directory",
                          path_.string());
    log_info("warning: cannot lock {} ({}); make sure that no other process writes to it", path_.string(),
             get_errno_message());
  }
  if (policy_ == ExistingRunPolicy::reject && contains_run()) {
    throw_invalid_input("--out {} already contains a run; add --resume or --overwrite, or specify another directory",
                        path_.string());
  }
}

SavedRun RunDirectory::find_saved_run() const {
  std::vector<i64> steps = list_checkpoint_steps();
  std::reverse(steps.begin(), steps.end());
  for (const i64 step : steps) {
    const fs::path directory = get_checkpoint_directory(step);
    if (const auto corruption = verify_checksums(directory)) {
      log_info("warning: skipping the corrupt checkpoint {}: {}", directory.string(), *corruption);
      continue;
    }
    return read_saved_run(directory);
  }
  // Restart from step 0 only if the run was stopped before it saved any checkpoint or model.
  const fs::path run_file = path_ / kRunFileName;
  const fs::path weights_file = get_model_directory() / kWeightsFileName;
  if (!steps.empty() || !fs::exists(run_file) ||
      (fs::exists(weights_file) && fs::last_write_time(weights_file) >= fs::last_write_time(run_file))) {
    throw_invalid_input("--out {} has no valid checkpoint to resume from; use --overwrite to restart", path_.string());
  }
  return read_saved_run(run_file);
}

void RunDirectory::begin_run(const RunState& state, const std::vector<fs::path>& input_paths, bool enable_tensorboard) {
  if (path_.empty()) {
    make_directories(kDefaultRunsDirectory);
    const std::vector<i64> existing_numbers = list_entry_numbers(kDefaultRunsDirectory, "");
    // create_directory is atomic, so runs that start concurrently get distinct directories.
    i64 number = existing_numbers.empty() ? 1 : existing_numbers.back() + 1;
    while (!fs::create_directory(path_ = fs::path(kDefaultRunsDirectory) / std::to_string(number))) ++number;
  }
  if (!lock_) {
    make_directories(path_);
    policy_ = ExistingRunPolicy::reject;  // a run created since this process started belongs to another process
    acquire_lock();
  }
  const i64 step = state.progress.step;
  if (!saved_run_) remove_previous_run(input_paths);
  clean_up_after_step(step);
  write_file_atomically(path_ / kRunFileName, serialize_run_state(state));
  sync_path(path_ / kRunFileName);
  write_file(path_ / kUnfinishedMarkerName, "");
  metrics_log_.emplace(path_ / kMetricsFileName, step);
  if (fs::exists(path_ / kSamplesFileName)) samples_log_.emplace(path_ / kSamplesFileName, step);
  if (enable_tensorboard) {
    // Rebuild a single event file from the metrics log, so that every reader shows each step exactly once.
    make_directories(path_ / kEventsDirectoryName);
    event_file_.emplace(path_ / kEventsDirectoryName, state.progress.elapsed_seconds);
    read_metrics(path_ / kMetricsFileName, [&](const StepMetrics& metrics) { event_file_->write(metrics); });
  }
}

void RunDirectory::clean_up_after_step(i64 step) const {
  for (const i64 checkpoint_step : list_checkpoint_steps()) {
    if (checkpoint_step <= step) continue;
    const fs::path damaged_path = get_checkpoint_directory(checkpoint_step).concat(".damaged");
    fs::remove_all(damaged_path);
    fs::rename(get_checkpoint_directory(checkpoint_step), damaged_path);
  }
  for (const fs::path& directory :
       {path_, get_model_directory(), path_ / kCheckpointsDirectoryName, path_ / kEventsDirectoryName}) {
    for (const fs::path& entry : list_entries(directory)) {
      const std::string name = entry.filename();
      const bool is_partial = name.starts_with('.') && name.ends_with(".partial");
      const bool is_event_file = name.starts_with("events.out.tfevents.") && name.find(".kiln.") != std::string::npos;
      if (is_partial || is_event_file) fs::remove_all(entry);
    }
  }
}

void RunDirectory::remove_previous_run(const std::vector<fs::path>& input_paths) const {
  const auto contains_input = [&](const fs::path& directory) {
    return std::ranges::any_of(input_paths,
                               [&](const fs::path& input_path) { return is_within_directory(input_path, directory); });
  };
  for (const i64 step : list_checkpoint_steps()) {
    if (!contains_input(get_checkpoint_directory(step))) continue;
    throw_invalid_input("--overwrite would delete {}, which is an input of this run; specify another --out",
                        get_checkpoint_directory(step).string());
  }
  for (const i64 step : list_checkpoint_steps()) remove_atomically(get_checkpoint_directory(step));
  if (contains_input(get_model_directory())) return;
  if (is_non_symlink_directory(get_model_directory())) {
    for (const char* name : {kConfigFileName, kWeightsFileName, kTokenizerFileName, kTokenizerConfigFileName})
      fs::remove(get_model_directory() / name);
  }
  std::error_code not_empty_error;
  fs::remove(get_model_directory(), not_empty_error);
}

void RunDirectory::log_metrics(const StepMetrics& metrics) {
  metrics_log_->write(metrics);
  if (event_file_) event_file_->write(metrics);
}

void RunDirectory::log_sample(const Sample& sample) {
  if (!samples_log_) samples_log_.emplace(path_ / kSamplesFileName, sample.step);
  samples_log_->write(sample);
}

void RunDirectory::save_model(const std::function<void(const fs::path&)>& write_files) const {
  (is_non_symlink_directory(get_model_directory()) ? replace_files_atomically : write_directory_atomically)(
      get_model_directory(), write_files);
  fs::remove(path_ / kUnfinishedMarkerName);
}

void RunDirectory::save_checkpoint(const RunState& state, i64 keep_count,
                                   const std::function<FileChecksums(const fs::path&)>& write_files) const {
  metrics_log_->sync();  // resuming requires every log line up to this step
  write_directory_atomically(get_checkpoint_directory(state.progress.step), [&](const fs::path& temporary_directory) {
    write_file(temporary_directory / kStateFileName, serialize_run_state(state));
    write_checksums(temporary_directory, write_files(temporary_directory));
  });
  const std::vector<i64> steps = list_checkpoint_steps();
  for (i64 i = 0; i < std::ssize(steps) - keep_count; ++i) {
    if (steps[i] != state.progress.best_step) remove_atomically(get_checkpoint_directory(steps[i]));
  }
}

std::vector<i64> RunDirectory::list_checkpoint_steps() const {
  return list_entry_numbers(path_ / kCheckpointsDirectoryName, kStepPrefix);
}

fs::path RunDirectory::get_checkpoint_directory(i64 step) const { return make_checkpoint_path(path_, step); }

}  // namespace kiln
