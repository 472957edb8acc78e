#pragma once

#include <set>

#include "cuda/stream.hpp"
#include "ops/collectives.hpp"

namespace kiln {
class ProcessGroup;
}  // namespace kiln

namespace kiln::cuda {

struct NcclInfo {
  fs::path path;
  std::string version;
};

/// Loads NCCL on first use. If it is missing, throws an error that includes the install command.
NcclInfo get_nccl_info();

/// Calls `enqueue_collectives` between ncclGroupStart and ncclGroupEnd. The collectives must be independent.
void run_in_nccl_group(const std::function<void()>& enqueue_collectives);

/// An NCCL communicator over the GPUs of all ranks.
class Communicator {
 public:
  /// Collective: every rank must call it, with its GPU's context current.
  Communicator(ProcessGroup& process_group, int device_index, bool allow_device_sharing);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator();

  /// Returns the number of ranks on this GPU.
  [[nodiscard]] i64 get_ranks_per_device() const { return ranks_per_device_; }

  /// Returns a function that enqueues `op` on a stream. The first call for each Collective::Kind is itself collective.
  std::function<void(const Stream&)> bind_collective(const Collective& op, const BufferTable& memory);

 private:
  void launch_collective(const Collective& op, const BufferTable& memory, const Stream& stream) const;

  int rank_, world_size_;
  i64 ranks_per_device_;
  void* handle_ = nullptr;
  std::set<Collective::Kind> connected_kinds_;
};

}  // namespace kiln::cuda
