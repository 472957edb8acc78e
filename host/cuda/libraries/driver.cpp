#include "cuda/libraries/driver.hpp"

#include <array>

#include "base/error.hpp"

namespace kiln::cuda {

void check_driver_status(CUresult status, const char* function_name) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  const char* description = nullptr;
  get_driver().cuGetErrorName.unchecked(status, &name);
  get_driver().cuGetErrorString.unchecked(status, &description);
  if (name == nullptr || description == nullptr)
    throw_runtime_error("{} failed with error {}", function_name, static_cast<int>(status));
  throw_runtime_error("{} failed: {} ({})", function_name, description, name);
}

const DriverApi& get_driver() {
  static const DriverApi api = with_error_context("no usable NVIDIA driver", [] { return DriverApi{}; });
  return api;
}

std::optional<int> get_driver_version() {
  try {
    int version = 0;
    get_driver().cuDriverGetVersion(&version);
    return version;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string format_cuda_version(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::vector<DeviceInfo> list_devices() {
  const DriverApi& api = get_driver();
  api.cuInit(0);
  int device_count = 0;
  api.cuDeviceGetCount(&device_count);
  if (device_count == 0) throw_runtime_error("the NVIDIA driver reports no GPU");

  std::vector<DeviceInfo> devices;
  for (int index = 0; index < device_count; ++index) {
    CUdevice device = 0;
    api.cuDeviceGet(&device, index);
    const auto get_attribute = [&](CUdevice_attribute attribute) {
      int value = 0;
      api.cuDeviceGetAttribute(&value, attribute, device);
      return value;
    };
    std::array<char, 256> name{};
    api.cuDeviceGetName(name.data(), name.size(), device);
    size_t memory_bytes = 0;
    api.cuDeviceTotalMem(&memory_bytes, device);
    devices.push_back({.index = index,
                       .name = name.data(),
                       .sm = 10 * get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                             get_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                       .sm_count = get_attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                       .memory_bytes = static_cast<i64>(memory_bytes),
                       .max_smem_bytes_per_block = get_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                       .l2_bytes = get_attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)});
  }
  return devices;
}

}  // namespace kiln::cuda
