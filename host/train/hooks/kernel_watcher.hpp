#pragma once

#include <functional>
#include <mutex>
#include <thread>

#include "cuda/jit/sources.hpp"

namespace kiln {

/// Polls the kernel override directory on a background thread. Each saved change is checked in a subprocess, because a
/// GPU fault is fatal to the process and a hung kernel cannot be stopped from within it.
class KernelWatcher {
 public:
  /// Returns a command that exits with status 0 if `modified` can replace `active_sources`; empty if no check is
  /// needed.
  using CheckCommandBuilder = std::function<std::vector<std::string>(const cuda::KernelSources& modified,
                                                                     const cuda::KernelSources& active_sources)>;

  struct ReloadResult {
    std::string changed_files;  // comma-separated paths
    std::optional<cuda::KernelSources> accepted_sources;
    std::string error_message;  // set if the change was rejected
  };

  KernelWatcher(cuda::KernelSources active_sources, CheckCommandBuilder build_check_command, double timeout_seconds);

  /// Removes and returns the oldest pending result, if any. Does not block.
  std::optional<ReloadResult> poll_result();

 private:
  void run_watch_loop(const std::stop_token& stop_token);
  std::optional<ReloadResult> check_modified_sources(const std::function<bool()>& is_stale);

  cuda::KernelSources active_sources_;
  CheckCommandBuilder build_check_command_;
  double timeout_seconds_;
  std::mutex mutex_;
  std::vector<ReloadResult> results_;
  std::jthread thread_;
};

}  // namespace kiln
