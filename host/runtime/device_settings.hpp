#pragma once

#include <string>
#include <vector>

#include "base/os/files.hpp"
#include "optim/data_parallel_config.hpp"

namespace kiln {

/// How kernels are selected, compiled and launched.
struct KernelSettings {
  fs::path override_directory;
  std::vector<std::string> preferred_variants;  // Tried before the default variants.
  bool line_info = false;
  bool disable_cuda_graphs = false;
};

/// Which device to open, and at which precision to compute on it.
struct DeviceSettings {
  std::string device = "auto";
  std::string precision;        // Empty: bf16 if the device supports it, otherwise fp32.
  std::string architecture;     // sm_NN: plan or compile for this architecture without a GPU.
  double memory_limit_gib = 0;  // 0: all free memory.
  bool is_training = true;
  bool int8 = false;
  KernelSettings kernels;
  DataParallelConfig data_parallel_config;  // open_device sets the rank and world size.
  bool quiet = false;
};

}  // namespace kiln
