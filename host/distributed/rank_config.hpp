#pragma once

#include <optional>
#include <string>

#include "abi/common.h"

namespace kiln {

constexpr i64 kMaxWorldSize = 4096;
constexpr const char* kLoopback = "127.0.0.1";

/// The rank of a process in its job, and the job's rendezvous address.
struct RankConfig {
  i64 rank = 0;
  i64 world_size = 1;
  i64 local_rank = 0;            // rank among the processes on this node
  std::string host = kLoopback;  // host of rank 0; only a multi-node job uses, and listens on, a non-loopback address
  int port = 0;
  std::string job_id;  // distinguishes this job's ranks from those of another job at the same address

  [[nodiscard]] bool is_local() const { return host == kLoopback; }
};

/// Reads the environment variables of torchrun, mpirun or srun. Returns nullopt if there is only one rank.
/// A nonempty `rendezvous_address` (HOST or HOST:PORT) overrides the address derived from the environment.
std::optional<RankConfig> read_launcher_rank_config(const std::string& rendezvous_address);

/// Returns the first host of a Slurm node list, for example n01 for n[01-04,07],m3.
std::string parse_first_slurm_host(const std::string& node_list);

}  // namespace kiln
