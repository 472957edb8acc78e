#include "runtime/device.hpp"

#include <algorithm>
#include <regex>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "cpu/backend.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "cuda/lowering/registry.hpp"
#include "graph/plan.hpp"

namespace kiln {
namespace {

/// The SM count of an H100, used when only an architecture is known. It determines the grid size of a few kernels.
constexpr int kDefaultSmCount = 132;

fs::path get_kernel_directory(const DeviceSettings& settings) {
  return settings.kernels.override_directory.empty() ? fs::path(get_env("KILN_KERNELS").value_or(""))
                                                     : settings.kernels.override_directory;
}

Device make_cpu_device(std::string reason, ProcessGroup& process_group) {
  return {.name = fmt::format("cpu ({})", cpu::format_cpu_info()),
          .selection_reason = std::move(reason),
          .backend = cpu::make_backend(&process_group),
          .variant_registry = cpu::query_variant_support};
}

Device make_compile_only_device(const DeviceSettings& settings) {
  std::smatch match;
  if (!std::regex_match(settings.architecture, match, std::regex("sm_([0-9]{2,4})a?"))) {
    throw_invalid_input("--arch is {}; use a name such as sm_80 or sm_90", settings.architecture);
  }
  const cuda::Target target{cuda::select_architecture(std::stoi(match[1]), cuda::get_nvrtc_info()), kDefaultSmCount};
  return {.name = target.get_architecture_name(),
          .compiler =
              cuda::Compiler{
                  .target = target, .sources = load_kernel_sources(settings), .line_info = settings.kernels.line_info},
          .variant_registry = cuda::make_variant_registry(target)};
}

Device select_device(const DeviceSettings& settings, ProcessGroup& process_group) {
  std::smatch match;
  if (!std::regex_match(settings.device, match, std::regex("auto|cpu|cuda(?::([0-9]{1,4}))?"))) {
    throw_invalid_input("--device is {}; use auto, cpu, cuda or cuda:N", settings.device);
  }
  if (!settings.architecture.empty()) return make_compile_only_device(settings);
  if (settings.device == "cpu") return make_cpu_device("selected with --device", process_group);

  cuda::BackendSettings backend_settings{
      .device_index = match[1].matched ? std::optional(std::stoi(match[1])) : std::nullopt,
      .sources = load_kernel_sources(settings),
      .use_cuda_graphs = !settings.kernels.disable_cuda_graphs,
      .line_info = settings.kernels.line_info,
      .quiet = settings.quiet};
  if (process_group.get_world_size() > 1)
    backend_settings.local_rank = static_cast<int>(process_group.get_rank_config().local_rank);
  try {
    auto backend = cuda::make_backend(std::move(backend_settings));
    Device device{
        .name = backend->get_name(),
        .selection_reason = match[1].matched ? "selected with --device" : "it is the GPU with the most free memory",
        .compiler = backend->get_compiler(),
        .variant_registry = backend->get_variant_registry()};
    device.backend = std::move(backend);
    return device;
  } catch (const Error& error) {
    if (settings.device != "auto") throw;
    if (!settings.quiet) log_info("using the CPU: {}", error.what());
    return make_cpu_device(error.what(), process_group);
  }
}

DType choose_precision(const std::string& requested_precision, const Device& device) {
  const bool has_bf16 = device.is_gpu() && device.compiler->target.has_bf16();
  if (requested_precision == "fp8") {
    if (!device.is_gpu()) return DType::f32;
    if (!device.compiler->target.has_fp8())
      throw_invalid_input("--precision fp8 needs a GPU of sm_89 or later; the device is {}; use {}", device.name,
                          has_bf16 ? "bf16" : "fp32");
    return DType::bf16;
  }
  if (requested_precision == "fp32" || (requested_precision.empty() && !has_bf16)) return DType::f32;
  if (!requested_precision.empty() && requested_precision != "bf16")
    throw_invalid_input("--precision is {}; use fp32, bf16 or fp8", requested_precision);
  if (!has_bf16)
    throw_invalid_input("--precision bf16 needs a GPU of sm_80 or later; the device is {}; use fp32", device.name);
  return DType::bf16;
}

/// Checks that all ranks use the same device type, precision and kernels, and initializes NCCL on a GPU.
void init_distributed(Device& device, const DeviceSettings& settings) {
  ProcessGroup& process_group = *device.process_group;
  std::map<std::string, std::string> settings_by_name = {{"--device", device.is_gpu() ? "a GPU" : "the CPU"},
                                                         {"--precision", std::string(device.get_precision_name())}};
  process_group.check_equal_across_ranks(settings_by_name);
  if (!device.is_gpu()) {
    device.ranks_per_device =
        1 + std::ranges::max(process_group.all_gather(process_group.get_rank_config().local_rank));
    return;
  }
  for (const auto& [path, source] : device.compiler->sources.get_files())
    settings_by_name["the kernel " + path] = compute_hash(source.text);
  process_group.check_equal_across_ranks(settings_by_name);
  device.ranks_per_device =
      device.get_cuda_backend("NCCL").init_communicator(process_group, settings.device.starts_with("cuda:"));
}

/// Accepts the variant names of both backends, because a run may be resumed on the other backend.
void validate_variant_names(const std::vector<std::string>& names) {
  std::vector<std::string> known_names = cuda::get_variant_names();
  known_names.insert(known_names.end(), {std::string(cpu::kSimdVariant), std::string(cpu::kReferenceVariant)});
  for (const std::string& name : names) {
    if (std::ranges::count(known_names, name) == 0)
      throw_invalid_input("--variant {} is unknown; {}", name, format_suggestion(name, known_names));
  }
}

}  // namespace

cuda::CudaBackend& Device::get_cuda_backend(std::string_view feature_name) const {
  auto* const cuda_backend = dynamic_cast<cuda::CudaBackend*>(backend.get());
  if (cuda_backend == nullptr) throw_invalid_input("{} needs a GPU; the device is {}", feature_name, name);
  return *cuda_backend;
}

cuda::KernelSources load_kernel_sources(const DeviceSettings& settings) {
  cuda::KernelSources sources(get_kernel_directory(settings));
  if (settings.quiet || sources.get_override_directory().empty()) return sources;
  bool has_override = false;
  for (const auto& [path, source] : sources.get_files()) {
    if (source.overridden) log_info("override {}", source.origin);
    has_override = has_override || source.overridden;
  }
  if (!has_override)
    log_info("override none: nothing in {} differs from the embedded kernels",
             sources.get_override_directory().string());
  for (const fs::path& file : sources.get_ignored_files())
    log_info("ignoring {}, which is not a .cu, .cuh or .h file", file.string());
  return sources;
}

Device open_device(const DeviceSettings& settings, ProcessGroup& process_group) {
  if (!settings.is_training && settings.precision == "fp8")
    throw_invalid_input("--precision fp8 is only for training; use bf16, fp32 or --int8");
  validate_variant_names(settings.kernels.preferred_variants);
  Device device = select_device(settings, process_group);
  device.process_group = &process_group;
  device.data_parallel_config = settings.data_parallel_config;
  device.data_parallel_config.rank = process_group.get_rank();
  device.data_parallel_config.world_size = process_group.get_world_size();
  device.precision = choose_precision(settings.precision, device);
  device.fp8 = settings.precision == "fp8";
  if (settings.memory_limit_gib > 0)
    device.memory_limit_bytes = static_cast<i64>(std::min(settings.memory_limit_gib, 1e9) * 0x1p30);
  device.int8 = settings.int8;
  if (!settings.kernels.preferred_variants.empty())
    device.variant_registry = prioritize_variants(device.variant_registry, settings.kernels.preferred_variants);
  if (!settings.quiet)
    log_info("device   {}, {}{}", device.name, device.get_precision_name(), device.int8 ? ", int8 weights" : "");
  if (!settings.quiet && !device.is_gpu() && !get_kernel_directory(settings).empty()) {
    log_info("the kernels in {} are not in use, because the device is not a GPU",
             get_kernel_directory(settings).string());
  }
  if (process_group.get_world_size() > 1) init_distributed(device, settings);
  return device;
}

}  // namespace kiln
