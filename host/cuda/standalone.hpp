// Loads a user's kernel from a file and launches it.
#pragma once

#include <array>

#include "cuda/jit/compiler.hpp"

namespace kiln::cuda {

struct StandaloneArgument {
  enum Kind { scalar, device_buffer, host_buffer };

  Kind kind = scalar;
  std::string bytes;  // for a buffer, overwritten with its contents after the launch
};

struct StandaloneLaunchConfig {
  std::string kernel_name;  // may be empty if the file has exactly one kernel
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned smem_bytes = 0;
};

/// Returns an image for cuModuleLoadData: the contents of a .ptx, .cubin or .fatbin file, or the cubin of a .cu file,
/// which may include kiln's kernel headers.
std::string load_module_image(const fs::path& file, const Compiler& compiler);

/// Launches the kernel once in the current context and returns the elapsed seconds. Throws if the number or sizes of
/// `arguments` do not match the kernel's parameters.
double launch_standalone(const std::string& image, const StandaloneLaunchConfig& launch_config,
                         std::span<StandaloneArgument> arguments);

}  // namespace kiln::cuda
