#include "report/report.hpp"

#include "cli/commands/commands.hpp"
#include "data/data_files.hpp"

namespace kiln::cli {
namespace {

struct ReportOptions {
  std::vector<std::string> run_directories;
  fs::path output_path = "report.html";
  std::string x_axis = "step";
};

void run_report(const ReportOptions& options) {
  if (options.run_directories.empty())
    throw_invalid_input("report requires a run directory, as in `kiln report runs/1`");
  const fs::path& output_path = options.output_path;
  if (!output_path.has_filename() || fs::is_directory(output_path))
    throw_invalid_input("--out {} is a directory; specify a file", output_path.string());
  if (fs::is_regular_file(output_path) && !fs::is_empty(output_path) && !is_report_file(output_path)) {
    throw_invalid_input("{} exists and is not a kiln report; remove it or choose another --out", output_path.string());
  }
  const std::string html =
      render_report_page({options.run_directories.begin(), options.run_directories.end()}, options.x_axis);
  if (output_path.has_parent_path()) make_directories(output_path.parent_path());
  write_file(output_path, html);
  fmt::print("{}\n", output_path.string());
}

void add_report_command(Command& root) {
  Command& command = root.add_subcommand("report", "Plot the training curves of one or more runs in an HTML report",
                                         "kiln report runs/1 runs/2 --out compared.html");
  auto& options = command.create_options<ReportOptions>();
  command.add_list("RUN_DIR", "", "Run directories written by `kiln train`", options.run_directories);
  command.add_path("--out", "FILE", "Output HTML file (default: report.html)", options.output_path);
  command.add_text("--by", "X", "Quantity on the x-axis: step, tokens or seconds", options.x_axis);
  command.set_action([&options] { run_report(options); });
}

const Registration report_registration(95, add_report_command);

}  // namespace
}  // namespace kiln::cli
