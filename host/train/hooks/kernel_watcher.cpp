#include "train/hooks/kernel_watcher.hpp"

#include <fmt/ranges.h>

#include <cstring>
#include <utility>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/os/subprocess.hpp"

namespace kiln {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};

/// Concatenates the paths and contents of the overrides in `directory`. Timestamps are too coarse to detect changes
/// reliably, and the files are small.
std::string snapshot_sources(const fs::path& directory) {
  try {
    const cuda::KernelSources sources(directory);
    std::string snapshot;
    for (const auto& [path, source] : sources.get_files()) snapshot += source.overridden ? path + source.text : "";
    return snapshot;
  } catch (const std::exception& error) {
    return error.what();
  }
}

std::string format_changed_files(const cuda::KernelSources& modified, const cuda::KernelSources& active_sources) {
  std::vector<std::string> paths;
  for (const auto& [path, source] : modified.get_files()) {
    if (!active_sources.get_files().contains(path) || active_sources.get_files().at(path).text != source.text)
      paths.push_back(path);
  }
  return fmt::format("{}", fmt::join(paths, ", "));
}

}  // namespace

KernelWatcher::KernelWatcher(cuda::KernelSources active_sources, CheckCommandBuilder build_check_command,
                             double timeout_seconds)
    : active_sources_(std::move(active_sources)),
      build_check_command_(std::move(build_check_command)),
      timeout_seconds_(timeout_seconds),
      thread_([this](const std::stop_token& stop_token) { run_watch_loop(stop_token); }) {}

std::optional<KernelWatcher::ReloadResult> KernelWatcher::poll_result() {
  const std::lock_guard lock(mutex_);
  if (results_.empty()) return std::nullopt;
  ReloadResult oldest = std::move(results_.front());
  results_.erase(results_.begin());
  return oldest;
}

void KernelWatcher::run_watch_loop(const std::stop_token& stop_token) {
  const fs::path directory = active_sources_.get_override_directory();
  std::optional<std::string> checked_snapshot;
  for (std::string previous_snapshot; !stop_token.stop_requested(); std::this_thread::sleep_for(kPollInterval)) {
    // Two identical consecutive snapshots indicate that the editor has finished writing.
    const std::string snapshot = snapshot_sources(directory);
    if (snapshot != std::exchange(previous_snapshot, snapshot) || snapshot == checked_snapshot) continue;
    const auto is_stale = [&] { return stop_token.stop_requested() || snapshot_sources(directory) != snapshot; };
    std::optional<ReloadResult> result;
    try {
      result = check_modified_sources(is_stale);
    } catch (const std::exception& error) {
      result = {.changed_files = directory, .error_message = error.what()};
    }
    // The subprocess read the directory itself, so its result is valid only if the files have not changed since.
    checked_snapshot = is_stale() ? std::nullopt : std::optional(snapshot);
    if (!checked_snapshot || !result) continue;
    if (result->accepted_sources) active_sources_ = *result->accepted_sources;
    const std::lock_guard lock(mutex_);
    results_.push_back(std::move(*result));
  }
}

std::optional<KernelWatcher::ReloadResult> KernelWatcher::check_modified_sources(
    const std::function<bool()>& is_stale) {
  const cuda::KernelSources modified(active_sources_.get_override_directory());
  ReloadResult result{.changed_files = format_changed_files(modified, active_sources_)};
  if (result.changed_files.empty()) return std::nullopt;
  const std::vector<std::string> command = build_check_command_(modified, active_sources_);
  const Stopwatch stopwatch;
  const SubprocessResult check = command.empty() ? SubprocessResult{} : run_subprocess(command, [&] {
    return stopwatch.get_elapsed_seconds() > timeout_seconds_ || is_stale();
  });
  if (check.termination == SubprocessResult::canceled) {
    result.error_message = fmt::format("the check timed out after {} s (--watch-limit)", timeout_seconds_);
  } else if (check.termination == SubprocessResult::signaled) {
    result.error_message = fmt::format("the check crashed: {}", strsignal(check.code));
  } else if (check.code != 0) {
    result.error_message = "the check failed:\n" + check.output.substr(0, check.output.find_last_not_of('\n') + 1);
  } else {
    result.accepted_sources = modified;
  }
  return result;
}

}  // namespace kiln
