#include <fmt/ranges.h>

#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/commands.hpp"
#include "cli/options.hpp"
#include "cpu/backend.hpp"
#include "cuda/jit/nvrtc.hpp"
#include "cuda/libraries/cublaslt.hpp"
#include "cuda/libraries/nccl.hpp"
#include "kernel_tools/check.hpp"
#include "runtime/device.hpp"

namespace kiln::cli {
namespace {

struct InfoOptions {
  DeviceSettings device;
  bool json = false;
};

/// Returns the result of `query`, or its error message, so that one missing component does not fail the command.
OrderedJson try_query(const std::function<OrderedJson()>& query) {
  try {
    return query();
  } catch (const Error& error) {
    return {{"problem", error.what()}};
  }
}

OrderedJson query_driver() {
  const fs::path path = cuda::get_driver().library.get_path();
  return {{"cuda", cuda::format_cuda_version(cuda::get_driver_version().value_or(0))}, {"path", path.string()}};
}

OrderedJson query_gpus() {
  OrderedJson gpus;
  for (const cuda::DeviceInfo& device : cuda::list_devices()) {
    gpus[fmt::format("cuda:{}", device.index)] = {
        {"name", device.name},
        {"architecture", fmt::format("sm_{}", device.sm)},
        {"multiprocessors", device.sm_count},
        {"memory_bytes", device.memory_bytes},
        {"free_bytes", try_query([&] { return cuda::Context(device.index).get_free_bytes(); })},
        {"shared_per_block_bytes", device.max_smem_bytes_per_block},
        {"l2_bytes", device.l2_bytes}};
  }
  return gpus;
}

OrderedJson query_nvrtc() {
  const cuda::NvrtcInfo& info = cuda::get_nvrtc_info();
  return {{"version", cuda::format_cuda_version(info.version)},
          {"path", info.path.string()},
          {"targets", fmt::format("sm_{}", fmt::join(info.architectures, " sm_"))}};
}

OrderedJson query_cublaslt() {
  const auto& [path, version] = cuda::get_cublaslt_info();
  return {{"version", fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)},
          {"path", path.string()}};
}

OrderedJson query_nccl() {
  const auto [path, version] = cuda::get_nccl_info();
  return {{"version", version}, {"path", path.string()}};
}

OrderedJson query_cache() {
  const fs::path directory = cuda::DiskCache().get_directory();
  std::error_code ignored_error;
  const std::vector<fs::path> entries =
      fs::is_directory(directory, ignored_error) ? expand_glob(directory / "*") : std::vector<fs::path>{};
  size_t total_bytes = 0;
  for (const fs::path& entry : entries) total_bytes += fs::is_regular_file(entry) ? fs::file_size(entry) : 0;
  return {{"folder", directory.string()}, {"entries", entries.size()}, {"size_bytes", total_bytes}};
}

OrderedJson query_selected_device(DeviceSettings settings) {
  settings.quiet = true;
  const Device device = open_device(settings);
  const Tensor matrix{0, 0, device.precision, 64, 64};
  const GemmBiasAct probe{.gemm = {.a = matrix, .b = matrix, .out = matrix, .b_transposed = true}};
  const auto run_probe = [&] {
    const CheckResult result =
        check_cases(*device.backend, {enumerate_cases({{"probe", probe}}, device.variant_registry).back()}).front();
    if (!result.error_message.empty()) return result.error_message;
    return std::string(device.is_gpu() ? "compiled a kernel; the kernel and a GEMM ran correctly"
                                       : "a GEMM ran correctly");
  };
  return {{"device", device.name},
          {"precision", device.get_precision_name()},
          {"why", device.selection_reason},
          {"probe", try_query(run_probe)}};
}

void print_tree(const OrderedJson& json, size_t indent) {
  for (const auto& item : json.items()) {
    const OrderedJson& value = item.value();
    std::string key = item.key();
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    if (key.ends_with("_bytes") && value.is_number()) {
      key.resize(key.rfind('_'));
      text = format_bytes(value);
    }
    if (value.is_object()) {
      fmt::print("{:{}}{}\n", "", indent, key);
      print_tree(value, indent + 2);
    } else {
      fmt::print("{:{}}{:{}} {}\n", "", indent, key, 22 - indent, text);
    }
  }
}

void run_info(const InfoOptions& options) {
  const OrderedJson info = {{"kiln", KILN_VERSION},
                            {"cpu", cpu::format_cpu_info()},
                            {"driver", try_query(query_driver)},
                            {"gpus", try_query(query_gpus)},
                            {"nvrtc", try_query(query_nvrtc)},
                            {"cublaslt", try_query(query_cublaslt)},
                            {"nccl", try_query(query_nccl)},
                            {"cache", query_cache()},
                            {"will_use", try_query([&] { return query_selected_device(options.device); })}};
  if (options.json) {
    fmt::print("{}\n", serialize_json(info));
  } else {
    print_tree(info, 0);
  }
}

void add_info_command(Command& root) {
  Command& command = root.add_subcommand(
      "info", "Show the detected devices and libraries, and the device that kiln selects", "kiln info");
  auto& options = command.create_options<InfoOptions>();
  add_device_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_info(options); });
}

const Registration info_registration(60, add_info_command);

}  // namespace
}  // namespace kiln::cli
