#pragma once

#include "cuda/jit/compiler.hpp"
#include "graph/backend.hpp"

namespace kiln {
class ProcessGroup;
}  // namespace kiln

namespace kiln::cuda {

struct TimedCall;

struct BackendSettings {
  std::optional<int> device_index;  // default: the GPU with the most free memory
  std::optional<int> local_rank;    // if set and device_index is not, selects GPU local_rank % GPU count
  KernelSources sources;
  bool use_cuda_graphs = true;
  bool line_info = false;
  bool quiet = false;
};

class CudaBackend : public Backend {
 public:
  [[nodiscard]] virtual const Compiler& get_compiler() const = 0;
  [[nodiscard]] virtual int get_device_index() const = 0;

  /// Sets the kernel sources for later bind calls. Runnables that are already bound keep their kernels.
  virtual void set_sources(KernelSources sources) = 0;

  /// Creates the NCCL communicator. Collective: all ranks must call it. `allow_device_sharing` permits several ranks on
  /// one GPU. Returns the number of ranks on this GPU.
  virtual i64 init_communicator(ProcessGroup& process_group, bool allow_device_sharing) = 0;

  /// Instruments the calls that `rebind` binds, runs `runnable`, and returns the start and end time of each call.
  virtual std::vector<TimedCall> trace_calls(const Runnable& rebind, const Runnable& runnable) = 0;

  /// Synchronizes, then starts or stops the Nsight capture range (cuProfilerStart, cuProfilerStop).
  virtual void set_profiling(bool enabled) = 0;
};

/// Throws if the driver, a GPU, NVRTC or cuBLASLt is missing. The error gives the cause and how to fix it.
std::unique_ptr<CudaBackend> make_backend(BackendSettings settings);

}  // namespace kiln::cuda
