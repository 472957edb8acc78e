#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/kernels.hpp"
#include "kernel_tools/check.hpp"

namespace kiln::cli {
namespace {

struct VariantSummary {
  i64 case_count = 0;
  double max_error_ratio = 0;
  std::vector<std::string> error_messages;
};

void print_summary(const std::string& name, const VariantSummary& summary) {
  constexpr size_t kMaxPrintedErrors = 4;
  fmt::print("{:4} {:44} {:>10}, max error {:.0f}% of tolerance\n", summary.error_messages.empty() ? "ok" : "FAIL",
             name, pluralize(summary.case_count, "case"), 100 * summary.max_error_ratio);
  for (size_t i = 0; i < std::min(summary.error_messages.size(), kMaxPrintedErrors); ++i)
    fmt::print("       {}\n", summary.error_messages[i]);
  if (summary.error_messages.size() > kMaxPrintedErrors)
    fmt::print("       and {} more\n", summary.error_messages.size() - kMaxPrintedErrors);
}

void run_check(const KernelToolOptions& options) {
  const Device device = options.open_checked_device();
  std::map<std::string, VariantSummary> summaries;
  for (const CheckResult& result :
       check_cases(*device.backend, filter_cases(options.make_cases(device, true), options.name_filters, device))) {
    VariantSummary& summary = summaries[result.op_case.get_name()];
    ++summary.case_count;
    summary.max_error_ratio = std::max(summary.max_error_ratio, result.error_ratio);
    if (!result.error_message.empty())
      summary.error_messages.push_back(
          fmt::format("{}; operands: {}", result.error_message, format_operands(result.op_case.node.op)));
  }
  OrderedJson variants = OrderedJson::array();
  size_t failure_count = 0;
  for (const auto& [name, summary] : summaries) {
    failure_count += summary.error_messages.size();
    variants.push_back({{"name", name},
                        {"cases", summary.case_count},
                        {"share_of_bound", summary.max_error_ratio},
                        {"faults", summary.error_messages}});
    if (!options.json) print_summary(name, summary);
  }
  if (options.json) fmt::print("{}\n", serialize_json({{"passed", failure_count == 0}, {"variants", variants}}));
  if (failure_count > 0) throw_runtime_error("{} failed", pluralize(static_cast<i64>(failure_count), "case"));
}

}  // namespace

void add_kernel_check_command(Command& kernels) {
  Command& command = kernels.add_subcommand(
      "check", "Compare each variant with its reference, on edge-case shapes or a model's shapes",
      "kiln kernels check norm --model tiny\n"
      "kiln kernels check norm_forward --kernels my-kernels");
  auto& options = command.create_options<KernelToolOptions>();
  options.add_options(command);
  command.set_action([&options] { run_check(options); });
}

}  // namespace kiln::cli
