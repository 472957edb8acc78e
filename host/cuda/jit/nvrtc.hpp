#pragma once

#include <string>
#include <vector>

#include "cuda/jit/sources.hpp"

namespace kiln::cuda {

struct NvrtcInfo {
  fs::path path;
  int version = 0;  // 13000 for 13.0
  std::vector<int> architectures;
};

/// Loads NVRTC on first use. If it is missing, throws an error that includes the install command.
const NvrtcInfo& get_nvrtc_info();

/// Returns `sm` if NVRTC supports it, otherwise the latest older architecture with the same major version, which is
/// binary compatible. Throws if there is none.
int select_architecture(int sm, const NvrtcInfo& nvrtc);

struct NvrtcOutput {
  std::string cubin, ptx, log;
};

/// Compiles files[0] with the other files as headers. A compile error is thrown as invalid input, with the NVRTC log.
NvrtcOutput run_nvrtc(const std::vector<const Source*>& files, std::vector<std::string> options);

}  // namespace kiln::cuda
