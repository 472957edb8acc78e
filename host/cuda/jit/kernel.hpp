#pragma once

#include "cuda/jit/compiler.hpp"
#include "cuda/stream.hpp"

namespace kiln::cuda {

/// A compiled kernel loaded into the current context. Copies refer to the same module.
class Kernel {
 public:
  explicit Kernel(const CompiledKernel& compiled);

  /// `argument` points to the kernel's argument struct, which is declared in abi/.
  void launch(const Stream& stream, const void* argument) const;

 private:
  std::shared_ptr<CUmod_st> module_;
  CUfunction function_ = nullptr;
  LaunchConfig launch_config_;
};

using Dim3 = std::array<unsigned, 3>;

/// `use_pdl` enables programmatic dependent launch.
void launch_kernel(CUfunction function, const Dim3& grid, const Dim3& block, unsigned smem_bytes, const Stream& stream,
                   void** arguments, bool use_pdl = false);

}  // namespace kiln::cuda
