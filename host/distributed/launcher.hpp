#pragma once

#include "distributed/process_group.hpp"

namespace kiln {

struct LauncherSettings {
  i64 local_rank_count = 0;        // ranks to fork; 0 for a single process or an external launcher
  std::string rendezvous_address;  // HOST or HOST:PORT from --meet; may be empty
  double timeout_seconds = 30;     // a rank that sends no heartbeat for this long is considered failed
};

/// Runs `job` on every rank: in `local_rank_count` forked processes, in the processes of an external launcher, or
/// otherwise in this process only. Only rank 0 returns, or throws the error of any rank. Call this before starting any
/// thread or initializing CUDA.
void run_distributed(const LauncherSettings& settings, const std::function<void(ProcessGroup&)>& job);

}  // namespace kiln
