#pragma once

#include <cuda.h>

#include <optional>

#include "abi/common.h"
#include "cuda/libraries/loader.hpp"

// cuda.h maps this name to a version that drivers before CUDA 12.8 lack. The older symbol has the same prototype.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end);

namespace kiln::cuda {

void check_driver_status(CUresult status, const char* function_name);

template <class Signature>
void check_status(CUresult status, const LibraryFunction<Signature>& function) {
  check_driver_status(status, function.name);
}

struct DriverApi {
  SharedLibrary library{"libcuda.so.1"};
  KILN_FUNCTION(cuInit);
  KILN_FUNCTION(cuDriverGetVersion);
  KILN_FUNCTION(cuGetErrorName);
  KILN_FUNCTION(cuGetErrorString);
  KILN_FUNCTION(cuDeviceGetCount);
  KILN_FUNCTION(cuDeviceGet);
  KILN_FUNCTION(cuDeviceGetName);
  KILN_FUNCTION(cuDeviceGetAttribute);
  KILN_FUNCTION(cuDeviceTotalMem);
  KILN_FUNCTION(cuDevicePrimaryCtxRetain);
  KILN_FUNCTION(cuDevicePrimaryCtxRelease);
  KILN_FUNCTION(cuCtxSetCurrent);
  KILN_FUNCTION(cuMemGetInfo);
  KILN_FUNCTION(cuMemAlloc);
  KILN_FUNCTION(cuMemFree);
  KILN_FUNCTION(cuMemHostAlloc);
  KILN_FUNCTION(cuMemFreeHost);
  KILN_FUNCTION(cuMemHostRegister);
  KILN_FUNCTION(cuMemHostUnregister);
  KILN_FUNCTION(cuMemcpyAsync);
  KILN_FUNCTION(cuMemsetD8Async);
  KILN_FUNCTION(cuStreamCreate);
  KILN_FUNCTION(cuStreamDestroy);
  KILN_FUNCTION(cuStreamSynchronize);
  KILN_FUNCTION(cuStreamWaitEvent);
  KILN_FUNCTION(cuStreamBeginCapture);
  KILN_FUNCTION(cuStreamEndCapture);
  KILN_FUNCTION(cuEventCreate);
  KILN_FUNCTION(cuEventDestroy);
  KILN_FUNCTION(cuEventRecordWithFlags);
  KILN_FUNCTION(cuEventSynchronize);
  KILN_FUNCTION(cuEventElapsedTime);
  KILN_FUNCTION(cuGraphInstantiateWithFlags);
  KILN_FUNCTION(cuGraphLaunch);
  KILN_FUNCTION(cuGraphDestroy);
  KILN_FUNCTION(cuGraphExecDestroy);
  KILN_FUNCTION(cuModuleLoadData);
  KILN_FUNCTION(cuModuleUnload);
  KILN_FUNCTION(cuModuleGetFunction);
  KILN_FUNCTION(cuFuncSetAttribute);
  KILN_FUNCTION(cuLaunchKernelEx);
  KILN_FUNCTION(cuTensorMapEncodeTiled);
  LibraryFunction<CUresult()> cuProfilerStart{library, "cuProfilerStart"};  // cudaProfiler.h is in a separate package
  LibraryFunction<CUresult()> cuProfilerStop{library, "cuProfilerStop"};
};

/// Loads the driver library on first use. Throws if it is missing.
const DriverApi& get_driver();

/// Returns the latest CUDA version that the driver supports, such as 13000, or nullopt without a driver. Does not call
/// cuInit.
std::optional<int> get_driver_version();

/// Formats 13000 as "13.0".
std::string format_cuda_version(int version);

struct DeviceInfo {
  int index = 0;
  std::string name;
  int sm = 0;  // 90 for compute capability 9.0
  int sm_count = 0;
  i64 memory_bytes = 0;
  i64 max_smem_bytes_per_block = 0;
  i64 l2_bytes = 0;
};

/// Initializes the driver and lists the GPUs. Throws if there is none.
std::vector<DeviceInfo> list_devices();

}  // namespace kiln::cuda
