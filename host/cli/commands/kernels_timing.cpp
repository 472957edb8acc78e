// The `kernels bench` and `kernels tune` subcommands.
#include <fmt/ranges.h>

#include "base/json.hpp"
#include "cli/commands/kernels.hpp"
#include "kernel_tools/timing.hpp"
#include "kernel_tools/tune.hpp"

namespace kiln::cli {
namespace {

struct KernelsTimingOptions : KernelToolOptions {
  double warmup_seconds = 0.1;
  bool all_variants = false;
  bool decode = false;
};

Device open_timing_device(KernelsTimingOptions options) {
  if (options.device.int8 && !options.decode) throw_invalid_input("--int8 applies only to generation; add --decode");
  if (options.optimizer_kind == OptimizerKind::muon && options.decode)
    throw_invalid_input("--optimizer applies only to training; omit either --optimizer or --decode");
  options.device.is_training = !options.decode;
  return options.open_checked_device();
}

std::vector<CountedCase> select_cases(const KernelsTimingOptions& options, const Device& device) {
  const ModelConfig model_config = options.load_model_config();
  const BatchShape shape = options.shape.resolve_for_model(model_config);
  const std::vector<OpCase> step_cases =
      options.decode
          ? make_decode_step_cases(model_config, shape, device)
          : make_training_step_cases(
                plan_training(model_config, shape, device, 1, {.kind = options.optimizer_kind}).training_program,
                device);
  std::vector<CountedCase> cases = count_distinct_cases(step_cases, options.name_filters, device);
  const auto is_unused = [](const CountedCase& op_case) { return op_case.call_count == 0; };
  if (!options.all_variants && !std::all_of(cases.begin(), cases.end(), is_unused)) std::erase_if(cases, is_unused);
  return cases;
}

/// Calls `function` with the kernel overrides temporarily disabled.
template <class Function>
auto run_with_embedded_kernels(const Device& device, const Function& function) {
  if (!device.compiler) return function();
  device.get_cuda_backend("timing").set_sources({});
  const auto result = function();
  device.get_cuda_backend("timing").set_sources(device.compiler->sources);
  return result;
}

bool is_overridden(const OpCase& op_case, const Device& device) {
  const std::vector<cuda::KernelSpec> kernels = get_case_kernels(op_case, device);
  return std::any_of(kernels.begin(), kernels.end(),
                     [&](const auto& kernel) { return device.compiler->sources.has_changes(kernel.source_path, {}); });
}

void run_bench(const KernelsTimingOptions& options) {
  const Device device = open_timing_device(options);
  const std::vector<CountedCase> cases = select_cases(options, device);
  const Roofline roofline = run_with_embedded_kernels(device, [&] { return measure_roofline(device); });
  if (!options.json) {
    fmt::print("Measured peak: {:.4g} TFLOP/s and {:.0f} GB/s\n", roofline.flops_per_second / 1e12,
               roofline.bytes_per_second / 1e9);
    fmt::print("{:44} {:>5} {:>9} {:>8} {:>6} {:>6} {:>9}  operands\n", "variant", "calls", "us", "TFLOP/s", "GB/s",
               "% peak", "speedup");
  }
  OrderedJson rows = OrderedJson::array();
  for (const CountedCase& op_case : cases) {
    const Op& op = op_case.node.op;
    const auto measure_seconds = [&] { return time_case(device, op_case, options.warmup_seconds); };
    const double seconds = measure_seconds();
    const bool has_override = is_overridden(op_case, device);
    const double speedup = has_override ? run_with_embedded_kernels(device, measure_seconds) / seconds : 1;
    const double tflops = count_flops(op) / seconds / 1e12;
    const double gigabytes_per_second = static_cast<double>(count_memory_bytes(op)) / seconds / 1e9;
    const double roofline_fraction = roofline.get_min_seconds(op) / seconds;
    rows.push_back({{"name", op_case.get_name()},
                    {"operands", format_operands(op)},
                    {"uses", op_case.call_count},
                    {"us", 1e6 * seconds},
                    {"tflop_per_s", tflops},
                    {"gb_per_s", gigabytes_per_second},
                    {"share_of_limit", roofline_fraction},
                    {"speed_up", speedup}});
    if (options.json) continue;
    fmt::print("{:44} {:5} {:9.1f} {:>8} {:6.0f} {:5.0f}% {:>9}  {}\n", op_case.get_name(), op_case.call_count,
               1e6 * seconds, tflops > 0 ? fmt::format("{:.4g}", tflops) : "", gigabytes_per_second,
               100 * roofline_fraction, has_override ? fmt::format("{:.3f}x", speedup) : "embedded",
               format_operands(op));
  }
  if (options.json) fmt::print("{}\n", serialize_json({{"device", device.name}, {"cases", rows}}));
}

OrderedJson report_tuning(const std::string& source, const TuneResult& result, const KernelsTimingOptions& options) {
  OrderedJson trials = OrderedJson::array();
  if (!options.json) fmt::print("{}: microseconds per step in the ops that use this kernel\n", source);
  for (size_t i = 0; i < result.trials.size(); ++i) {
    const auto& [tuning, seconds, discard_reason] = result.trials[i];
    trials.push_back({{"tuning", tuning.description}, {"us", 1e6 * seconds}, {"discarded", discard_reason}});
    if (options.json) continue;
    fmt::print("  {:>10}  {}{}{}\n", discard_reason.empty() ? fmt::format("{:.1f}", 1e6 * seconds) : "discarded",
               tuning.description, i == result.best_index ? (i == 0 ? "  <- kept" : "  <- saved") : "",
               discard_reason.empty() ? "" : ": " + discard_reason);
  }
  return {{"source", source}, {"winner", result.trials[result.best_index].tuning.description}, {"trials", trials}};
}

void run_tune(const KernelsTimingOptions& options) {
  const Device device = open_timing_device(options);
  const cuda::KernelSources& sources = device.get_cuda_backend("tuning").get_compiler().sources;
  if (sources.get_override_directory().empty())
    throw_invalid_input("tune requires --kernels DIR to save its results; create it with `kiln kernels export DIR`");
  std::map<std::string, std::vector<CountedCase>> cases_by_source;
  for (const CountedCase& op_case : select_cases(options, device)) {
    for (const cuda::KernelSpec& kernel : get_case_kernels(op_case, device)) {
      const bool is_selected = matches_filter(options.name_filters, kernel.source_path) ||
                               matches_filter(options.name_filters, op_case.get_name());
      if (is_selected && !cuda::find_tunables(sources.get_files().at(kernel.source_path).text).empty())
        cases_by_source[kernel.source_path].push_back(op_case);
    }
  }
  if (cases_by_source.empty())
    throw_invalid_input(
        "the selected kernels declare no tunable parameters; declare one as in `constexpr int kWarps = 4;  // tune: 2 "
        "4 8`");
  OrderedJson reports = OrderedJson::array();
  for (const auto& entry : cases_by_source) {
    const std::string& source = entry.first;
    const std::string original_text = sources.get_files().at(source).text;
    const TuneResult result =
        with_error_context(source, [&] { return tune_source(device, source, entry.second, options.warmup_seconds); });
    reports.push_back(report_tuning(source, result, options));
    if (result.best_index == 0) continue;
    if (cuda::KernelSources(sources.get_override_directory()).get_files().at(source).text != original_text)
      throw_runtime_error("{} was modified during tuning, so the best configuration was not saved", source);
    sources.export_file(source, sources.get_override_directory());
  }
  if (options.json) fmt::print("{}\n", serialize_json({{"sources", reports}}));
}

void configure_timing_command(Command& command, void (*run)(const KernelsTimingOptions&), double default_seconds) {
  auto& options = command.create_options<KernelsTimingOptions>();
  options.warmup_seconds = default_seconds;
  options.add_options(command);
  command.add_number("--seconds", {0, 60}, "Warmup duration per op in seconds; the measurement takes the same time",
                     options.warmup_seconds);
  command.add_flag("--all-variants", "Include the variants that are not selected for the step", options.all_variants);
  command.add_flag("--decode",
                   "Use a decode step instead of a training step, with --batch sequences of up to --seq tokens",
                   options.decode);
  add_inference_options(command, options.device);
  command.set_action([&options, run] { run(options); });
}

}  // namespace

void add_kernel_timing_commands(Command& kernels) {
  configure_timing_command(
      kernels.add_subcommand("bench",
                             "Benchmark each op of a model's step, and compare overrides with the embedded kernels",
                             "kiln kernels bench norm --model tiny\n"
                             "kiln kernels bench norm --model gpt2-124m --batch 64 --kernels my-kernels"),
      run_bench, 0.1);
  configure_timing_command(
      kernels.add_subcommand("tune",
                             "Autotune: try every combination of tunable parameters and save the fastest correct one",
                             "kiln kernels tune norm_forward --batch 64 --kernels my-kernels"),
      run_tune, 0.03);
}

}  // namespace kiln::cli
