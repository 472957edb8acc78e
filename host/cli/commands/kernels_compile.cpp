#include <fmt/ranges.h>

#include <set>

#include "base/clock.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/kernels.hpp"
#include "cuda/gemm_autotuner.hpp"

namespace kiln::cli {
namespace {

struct KernelsCompileOptions : KernelToolOptions {
  fs::path output_directory;
};

std::vector<cuda::KernelSpec> select_kernels(const KernelsCompileOptions& options, const Device& device) {
  std::set<cuda::KernelSpec> kernels;
  if (matches_filter(options.name_filters, cuda::get_checksum_kernel_spec().source_path))
    kernels.insert(cuda::get_checksum_kernel_spec());
  for (const OpCase& op_case : options.make_cases(device, false)) {
    for (const cuda::KernelSpec& kernel : get_case_kernels(op_case, device)) {
      if (matches_filter(options.name_filters, kernel.source_path) ||
          matches_filter(options.name_filters, op_case.get_name()))
        kernels.insert(kernel);
    }
  }
  if (kernels.empty())
    throw_invalid_input("no kernel used by this model and architecture matches {}; see `kiln kernels list`",
                        fmt::join(options.name_filters, " or "));
  return {kernels.begin(), kernels.end()};
}

std::string format_constants(const cuda::KernelSpec& spec, char separator) {
  std::string text;
  for (const auto& [name, value] : spec.constants) text += fmt::format("{}{}={}", separator, name, value);
  return text;
}

void print_table(const std::vector<cuda::CompiledKernel>& kernels) {
  fmt::print("{:38} {:>7} {:>9} {:>7} {:>6}  constants\n", "kernel", "ms", "registers", "smem", "spills");
  for (const cuda::CompiledKernel& kernel : kernels) {
    fmt::print("{:38} {:>7} {:9} {:7} {:6} {}\n", kernel.spec.get_name(),
               kernel.cached ? "cached" : fmt::format("{:.0f}", kernel.compile_ms), kernel.register_count,
               kernel.smem_bytes, kernel.spill_bytes, format_constants(kernel.spec, ' '));
    for (const std::string& warning : kernel.warnings) fmt::print("    {}\n", warning);
  }
}

void print_json(const std::vector<cuda::CompiledKernel>& kernels, const cuda::Target& target) {
  OrderedJson entries = OrderedJson::array();
  for (const cuda::CompiledKernel& kernel : kernels) {
    entries.push_back({{"name", kernel.spec.get_name()},
                       {"source", kernel.spec.source_path},
                       {"constants", kernel.spec.constants},
                       {"cached", kernel.cached},
                       {"compile_ms", kernel.compile_ms},
                       {"registers", kernel.register_count},
                       {"shared_bytes", kernel.smem_bytes},
                       {"spill_bytes", kernel.spill_bytes},
                       {"warnings", kernel.warnings}});
  }
  fmt::print("{}\n", serialize_json({{"arch", target.get_architecture_name()}, {"kernels", entries}}));
}

void run_compile(const KernelsCompileOptions& options) {
  const Device device = open_device(options.device);
  if (!device.compiler)
    throw_invalid_input("no GPU to compile for; specify a target architecture, such as --arch sm_90");
  const Stopwatch stopwatch;
  const std::vector<cuda::CompiledKernel> kernels = device.compiler->compile_all(select_kernels(options, device));
  if (options.json) {
    print_json(kernels, device.compiler->target);
  } else {
    print_table(kernels);
  }
  const auto cached_count =
      std::count_if(kernels.begin(), kernels.end(), [](const auto& kernel) { return kernel.cached; });
  if (!options.device.quiet)
    log_info("{}, {} from the cache, in {:.2f} s", pluralize(std::ssize(kernels), "kernel"), cached_count,
             stopwatch.get_elapsed_seconds());
  if (options.output_directory.empty()) return;
  make_directories(options.output_directory);
  for (const cuda::CompiledKernel& kernel : kernels) {
    const std::string stem = options.output_directory / (kernel.spec.get_name() + format_constants(kernel.spec, '.'));
    write_file(stem + ".ptx", kernel.ptx);
    write_file(stem + ".cubin", kernel.cubin);
  }
}

}  // namespace

void add_kernel_compile_command(Command& kernels) {
  Command& command =
      kernels.add_subcommand("compile", "Compile the kernels for a model's shapes and report their resource usage",
                             "kiln kernels compile attention --arch sm_90 --model gpt2-124m");
  auto& options = command.create_options<KernelsCompileOptions>();
  options.add_options(command);
  add_arch_option(command, options.device);
  command.add_path("--out", "DIR", "Output directory for each kernel's PTX and cubin", options.output_directory);
  command.set_action([&options] { run_compile(options); });
}

}  // namespace kiln::cli
