#pragma once

#include <span>

#include "abi/common.h"
#include "cuda/jit/cache.hpp"
#include "cuda/jit/kernel_spec.hpp"
#include "cuda/jit/sources.hpp"

namespace kiln::cuda {

/// The GPU properties that variant selection and kernel compilation depend on.
struct Target {
  int sm = 0;
  int sm_count = 0;

  [[nodiscard]] bool has_bf16() const { return sm >= 80; }
  [[nodiscard]] bool has_fp8() const { return sm >= 89; }

  /// Returns the maximum number of blocks in a thread block cluster.
  [[nodiscard]] int get_max_cluster_size() const { return sm >= 90 ? 8 : 1; }

  /// Returns the maximum shared memory per block, in KiB.
  [[nodiscard]] int get_max_smem_kib() const {
    if (sm >= 90 && sm < 120) return 227;
    if (sm == 80 || sm == 87) return 163;
    return sm > 80 ? 99 : 64;
  }

  /// Returns NVRTC's -arch value. Hopper-specific instructions such as wgmma require sm_90a.
  [[nodiscard]] std::string get_architecture_name() const { return "sm_" + std::to_string(sm) + (sm == 90 ? "a" : ""); }
};

struct CompiledKernel {
  KernelSpec spec;
  std::string cubin, ptx;
  LaunchConfig launch_config{};
  i64 register_count = 0;
  i64 smem_bytes = 0;  // static and dynamic
  i64 spill_bytes = 0;
  std::vector<std::string> warnings;
  bool cached = false;
  double compile_ms = 0;
};

struct Compiler {
  Target target;
  KernelSources sources;
  DiskCache cache;
  bool line_info = false;  // compile with -lineinfo, for profilers

  [[nodiscard]] std::vector<std::string> make_nvrtc_options(const KernelSpec& spec) const;
  [[nodiscard]] CompiledKernel compile(const KernelSpec& spec) const;

  /// Compiles `specs` in parallel.
  [[nodiscard]] std::vector<CompiledKernel> compile_all(std::span<const KernelSpec> specs) const;
};

}  // namespace kiln::cuda
