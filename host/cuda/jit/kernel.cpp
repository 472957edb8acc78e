#include "cuda/jit/kernel.hpp"

#include <limits>

#include "base/error.hpp"

namespace kiln::cuda {

Kernel::Kernel(const CompiledKernel& compiled) : launch_config_(compiled.launch_config) {
  with_error_context(compiled.spec.source_path, [&] {
    if (launch_config_.block_count < 1 || launch_config_.block_count > std::numeric_limits<int>::max())
      throw_runtime_error("invalid grid size: {} blocks", launch_config_.block_count);
    CUmodule module = nullptr;
    get_driver().cuModuleLoadData(&module, compiled.cubin.data());
    module_ = make_shared_handle(module, get_driver().cuModuleUnload);
    get_driver().cuModuleGetFunction(&function_, module, compiled.spec.get_name().c_str());
    if (get_driver().cuFuncSetAttribute.unchecked(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                  static_cast<int>(launch_config_.smem_bytes)) != CUDA_SUCCESS) {
      throw_invalid_input("the kernel requires {} bytes of shared memory, which exceeds this GPU's limit per block",
                          compiled.smem_bytes);
    }
    if (launch_config_.prefer_max_smem) {
      get_driver().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                      CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
    }
  });
}

void Kernel::launch(const Stream& stream, const void* argument) const {
  void* arguments[] = {const_cast<void*>(argument)};
  launch_kernel(function_, {static_cast<unsigned>(launch_config_.block_count), 1, 1},
                {static_cast<unsigned>(launch_config_.threads_per_block), 1, 1},
                static_cast<unsigned>(launch_config_.smem_bytes), stream, arguments, launch_config_.use_pdl);
}

void launch_kernel(CUfunction function, const Dim3& grid, const Dim3& block, unsigned smem_bytes, const Stream& stream,
                   void** arguments, bool use_pdl) {
  CUlaunchAttribute pdl_attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  pdl_attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{grid[0],  grid[1],    grid[2],      block[0],       block[1],
                              block[2], smem_bytes, stream.get(), &pdl_attribute, use_pdl ? 1U : 0U};
  get_driver().cuLaunchKernelEx(&config, function, arguments, nullptr);
}

}  // namespace kiln::cuda
