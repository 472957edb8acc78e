#include "cuda/jit/compiler.hpp"

#include <fmt/ranges.h>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "cuda/jit/cubin.hpp"
#include "cuda/jit/nvrtc.hpp"

namespace kiln::cuda {
namespace {

/// The key covers every input of the compilation. NVRTC's file size distinguishes patch releases of the same version.
std::string make_cache_key(const std::vector<const Source*>& files, const std::vector<std::string>& options) {
  const NvrtcInfo& nvrtc = get_nvrtc_info();
  std::string cache_key =
      fmt::format("cubin {} {} {}", nvrtc.version, fs::file_size(nvrtc.path), fmt::join(options, " "));
  for (const Source* file : files) {
    cache_key += fmt::format("\n{} {} {}\n{}", file->path, file->origin, file->text.size(), file->text);
  }
  return cache_key;
}

std::string serialize_output(const NvrtcOutput& output) { return output.log + '\0' + output.ptx + '\0' + output.cubin; }

NvrtcOutput deserialize_output(const std::string& entry) {
  const size_t ptx_offset = entry.find('\0') + 1;
  const size_t cubin_offset = entry.find('\0', ptx_offset) + 1;
  return {.cubin = entry.substr(cubin_offset),
          .ptx = entry.substr(ptx_offset, cubin_offset - ptx_offset - 1),
          .log = entry.substr(0, ptx_offset - 1)};
}

/// Returns the largest number that precedes `unit` in the ptxas log, or 0 if there is none.
i64 parse_ptxas_statistic(const std::string& log, std::string_view unit) {
  i64 max_value = 0;
  for (size_t end = log.find(unit); end != std::string::npos; end = log.find(unit, end + 1)) {
    max_value = std::max(max_value, std::strtol(log.c_str() + log.rfind(' ', end - 1), nullptr, 10));
  }
  return max_value;
}

std::vector<std::string> extract_warnings(const std::string& log) {
  std::vector<std::string> lines = split_string(log, '\n');
  std::erase_if(lines, [](const std::string& line) {
    return line.find("warning") == std::string::npos && line.find("Performance Loss") == std::string::npos;
  });
  return lines;
}

LaunchConfig read_launch_config(const std::string& cubin, const KernelSpec& spec, const std::string& origin) {
  if (!find_symbol(cubin, spec.get_name())) {
    throw_invalid_input("{} must define the kernel `extern \"C\" __global__ void {}(...)`", origin, spec.get_name());
  }
  const auto bytes = find_symbol(cubin, "launch_config");
  if (!bytes || bytes->size() != sizeof(LaunchConfig)) {
    throw_invalid_input(
        "{} must define its launch configuration as `extern \"C\" __device__ const LaunchConfig launch_config{{...}}`",
        origin);
  }
  return read_value<LaunchConfig>(*bytes, 0);
}

}  // namespace

std::vector<std::string> Compiler::make_nvrtc_options(const KernelSpec& spec) const {
  std::vector<std::string> options = {"-arch=" + target.get_architecture_name(),
                                      "-std=c++20",
                                      "-default-device",
                                      "--no-source-include",
                                      "--ptxas-options=-v",
                                      fmt::format("-DSM_COUNT={}", target.sm_count)};
  if (line_info) options.emplace_back("-lineinfo");
  for (const auto& [name, value] : spec.constants) options.push_back(fmt::format("-D{}={}", name, value));
  return options;
}

CompiledKernel Compiler::compile(const KernelSpec& spec) const {
  const Stopwatch stopwatch;
  std::vector<const Source*> files = sources.find_includes(spec.source_path);
  Source checked_source = *files[0];
  checked_source.text += format_signature_check(spec);
  files[0] = &checked_source;
  const std::vector<std::string> options = make_nvrtc_options(spec);
  const std::string cache_key = make_cache_key(files, options);
  const std::optional<std::string> entry = cache.find(cache_key);
  const NvrtcOutput output = entry ? deserialize_output(*entry) : run_nvrtc(files, options);
  if (!entry) cache.store(cache_key, serialize_output(output));

  LaunchConfig launch_config = read_launch_config(output.cubin, spec, files[0]->origin);
  launch_config.use_pdl = launch_config.use_pdl && target.sm >= 90;
  return {.spec = spec,
          .cubin = output.cubin,
          .ptx = output.ptx,
          .launch_config = launch_config,
          .register_count = parse_ptxas_statistic(output.log, " registers"),
          .smem_bytes = parse_ptxas_statistic(output.log, " bytes smem") + launch_config.smem_bytes,
          .spill_bytes = parse_ptxas_statistic(output.log, " bytes spill stores"),
          .warnings = extract_warnings(output.log),
          .cached = entry.has_value(),
          .compile_ms = 1e3 * stopwatch.get_elapsed_seconds()};
}

std::vector<CompiledKernel> Compiler::compile_all(std::span<const KernelSpec> specs) const {
  std::vector<CompiledKernel> kernels(specs.size());
  parallel_for(specs.size(), [&](size_t i) { kernels[i] = compile(specs[i]); });
  return kernels;
}

}  // namespace kiln::cuda
