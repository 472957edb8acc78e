#pragma once

#include <optional>

#include "cuda/backend.hpp"
#include "distributed/process_group.hpp"
#include "runtime/device_settings.hpp"

namespace kiln {

/// The selected device, with its backend, precision and process group.
struct Device {
  std::string name;
  std::string selection_reason;
  std::unique_ptr<Backend> backend;        // Null if only --arch was specified.
  std::optional<cuda::Compiler> compiler;  // Absent on the CPU.
  VariantRegistry variant_registry;
  DType precision = DType::f32;  // The activation dtype.
  bool fp8 = false;              // Training GEMMs use FP8, which the CPU emulates.
  std::optional<i64> memory_limit_bytes;
  bool int8 = false;         // Generation and evaluation quantize the weights to int8.
  i64 ranks_per_device = 1;  // Number of ranks that use this device's memory.
  ProcessGroup* process_group = &ProcessGroup::get_single_process_group();
  DataParallelConfig data_parallel_config;

  /// Throws if the device is not a physical GPU. The error message says that `feature_name` needs one.
  [[nodiscard]] cuda::CudaBackend& get_cuda_backend(std::string_view feature_name) const;

  [[nodiscard]] std::string_view get_precision_name() const { return fp8 ? "fp8" : get_name(precision); }
  [[nodiscard]] bool is_gpu() const { return compiler.has_value(); }
};

/// Loads the kernel sources, and logs each override to stderr.
cuda::KernelSources load_kernel_sources(const DeviceSettings& settings);

/// Opens the device selected by `settings`, and logs it to stderr. All ranks of `process_group` must call this.
Device open_device(const DeviceSettings& settings,
                   ProcessGroup& process_group = ProcessGroup::get_single_process_group());

}  // namespace kiln
