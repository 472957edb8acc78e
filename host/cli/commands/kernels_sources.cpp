// The `kernels list` and `kernels export` subcommands.
#include <fmt/ranges.h>

#include "base/json.hpp"
#include "cli/commands/kernels.hpp"
#include "cuda/jit/tunables.hpp"

namespace kiln::cli {
namespace {

struct ListOptions {
  std::vector<std::string> name_filters;
  DeviceSettings device{.quiet = true};
  bool json = false;
};

void run_list(const ListOptions& options) {
  const cuda::KernelSources sources = load_kernel_sources(options.device);
  const cuda::KernelSources embedded;
  OrderedJson kernels = OrderedJson::array();
  for (const auto& [path, source] : sources.get_files()) {
    if (!path.ends_with(".cu") || !matches_filter(options.name_filters, path)) continue;
    const bool is_overridden = sources.has_changes(path, embedded);
    std::vector<std::string> tunable_values;
    OrderedJson tunables = OrderedJson::object();
    for (const cuda::Tunable& tunable : cuda::find_tunables(source.text)) {
      tunable_values.push_back(tunable.name + "=" + tunable.value);
      tunables[tunable.name] = tunable.candidates;
    }
    kernels.push_back(
        {{"name", fs::path(path).stem()}, {"source", path}, {"overridden", is_overridden}, {"tunables", tunables}});
    if (!options.json)
      fmt::print("{:48} {:9} {}\n", path, is_overridden ? "override" : "embedded", fmt::join(tunable_values, " "));
  }
  if (kernels.empty()) throw_invalid_input("no kernel path contains {}", fmt::join(options.name_filters, " or "));
  if (options.json) fmt::print("{}\n", serialize_json({{"kernels", kernels}}));
}

void run_export(const fs::path& output_directory) {
  if (output_directory.empty())
    throw_invalid_input("export requires an output directory, as in `kiln kernels export my-kernels`");
  const cuda::ExportResult counts = cuda::export_sources(output_directory);
  for (const fs::path& file : counts.preserved_files) fmt::print("Kept modified file {}\n", file.string());
  fmt::print("Wrote {0} files to {1}. Edit them, and pass --kernels {1}\n", counts.written_count,
             output_directory.string());
}

}  // namespace

void add_kernel_source_commands(Command& kernels) {
  Command& list_command = kernels.add_subcommand(
      "list", "List the kernel files with their override status and tunable parameters", "kiln kernels list attention");
  auto& options = list_command.create_options<ListOptions>();
  list_command.add_list("NAME", "", "List only the files whose path contains one of these strings",
                        options.name_filters);
  list_command.add_path("--kernels", "DIR", "Directory of kernel source overrides (or set KILN_KERNELS)",
                        options.device.kernels.override_directory);
  add_json_option(list_command, options.json);
  list_command.set_action([&options] { run_list(options); });

  Command& export_command =
      kernels.add_subcommand("export", "Write the embedded kernel sources to a directory, keeping modified files",
                             "kiln kernels export my-kernels");
  auto& output_directory = export_command.create_options<fs::path>();
  export_command.add_path("DIR", "", "Output directory", output_directory);
  export_command.set_action([&output_directory] { run_export(output_directory); });
}

}  // namespace kiln::cli
