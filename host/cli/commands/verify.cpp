#include "eval/verify.hpp"

#include "base/json.hpp"
#include "cli/commands/commands.hpp"
#include "cli/options.hpp"

namespace kiln::cli {
namespace {

struct VerifyOptions {
  VerifySettings verify;
  DeviceSettings device;
  bool json = false;
};

void print_json(const std::vector<TensorComparison>& comparisons, bool passed) {
  OrderedJson checks;
  for (const TensorComparison& comparison : comparisons) {
    checks.push_back({{"name", comparison.name},
                      {"error", comparison.relative_error},
                      {"bound", comparison.tolerance},
                      {"largest_difference", comparison.max_abs_error},
                      {"passed", comparison.is_within_tolerance()}});
  }
  fmt::print("{}\n", serialize_json({{"passed", passed}, {"checks", checks}}));
}

void print_table(const std::vector<TensorComparison>& comparisons) {
  fmt::print("{:<26}{:>10}{:>11}{:>16}\n", "tensor or gradient", "rel error", "tolerance", "max abs error");
  for (const TensorComparison& comparison : comparisons) {
    fmt::print("{:<26}{:>10.1e}{:>11.1e}{:>16.1e}  {}\n", comparison.name, comparison.relative_error,
               comparison.tolerance, comparison.max_abs_error, comparison.is_within_tolerance() ? "ok" : "FAILED");
  }
}

void run_verify(const VerifyOptions& options) {
  if (options.verify.model.empty() || options.verify.debug_state_path.empty()) {
    throw_invalid_input(
        "verify requires a debug state and its model, as in: kiln verify gpt2_124M_debug_state.bin --model gpt2");
  }
  const std::vector<TensorComparison> comparisons = verify_model(options.verify, options.device);
  const auto failure_count =
      std::count_if(comparisons.begin(), comparisons.end(), std::not_fn(&TensorComparison::is_within_tolerance));
  if (options.json) {
    print_json(comparisons, failure_count == 0);
  } else {
    print_table(comparisons);
  }
  if (failure_count > 0) throw_runtime_error("{} of {} checks failed", failure_count, comparisons.size());
  log_info("all {} checks passed", comparisons.size());
}

void add_verify_command(Command& root) {
  Command& command = root.add_subcommand("verify", "Compare logits, loss and gradients with an llm.c debug state",
                                         "kiln verify gpt2_124M_debug_state.bin --model gpt2_124M.bin");
  auto& options = command.create_options<VerifyOptions>();
  command.add_path("STATE", "", "llm.c debug state file, version 1 or 2", options.verify.debug_state_path);
  command.add_text("--model", "M",
                   "Model that produced the debug state: an llm.c .bin file, a model directory or a Hub model ID",
                   options.verify.model);
  command.add_number("--tolerance", {0, 1e6},
                     "Maximum relative L2 error (default: depends on the tensor and the precision)",
                     options.verify.tolerance);
  add_device_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_verify(options); });
}

const Registration verify_registration(57, add_verify_command);

}  // namespace
}  // namespace kiln::cli
