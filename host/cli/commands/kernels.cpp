#include "cli/commands/kernels.hpp"

#include <tuple>

#include "base/json.hpp"
#include "cli/commands/commands.hpp"
#include "runtime/model_files.hpp"

namespace kiln::cli {

void KernelToolOptions::add_options(Command& command) {
  command.add_list("NAME", "", "Select only the ops, variants or kernel files whose name contains one of these strings",
                   name_filters);
  add_model_option(command, model);
  command.add_text("--description", "JSON", "Model config as an inline JSON string, instead of --model",
                   model_config_json);
  add_shape_options(command, shape);
  add_optimizer_option(command, optimizer_kind);
  add_device_options(command, device);
  add_profiler_options(command, device);
  add_json_option(command, json);
  command.add_flag("--quiet", "Print only results and errors", device.quiet);
}

Device KernelToolOptions::open_checked_device() const {
  Device opened_device = open_device(device);
  // The CPU variants would pass without running the overridden kernels, which would look like a successful check.
  const bool has_overrides = !device.kernels.override_directory.empty() || get_env("KILN_KERNELS");
  if (has_overrides && device.device == "auto")
    std::ignore = opened_device.get_cuda_backend("running kernels from --kernels");
  return opened_device;
}

ModelConfig KernelToolOptions::load_model_config() const {
  if (model_config_json.empty()) return open_model(model.empty() ? "gpt2-124m" : model).config;
  return with_error_context("--description", [&] { return parse_model_config(parse_json_object(model_config_json)); });
}

std::vector<OpCase> KernelToolOptions::make_cases(const Device& opened_device, bool use_edge_cases) const {
  std::vector<Workload> workloads = make_edge_case_workloads(opened_device.fp8);
  if (!use_edge_cases || !model.empty() || !model_config_json.empty()) {
    const BatchShape resolved_shape = shape.resolve_for_model(load_model_config());
    workloads = {{load_model_config(),
                  resolved_shape.micro_batch_size > 0 ? resolved_shape.micro_batch_size : resolved_shape.batch_size,
                  resolved_shape.seq_len, optimizer_kind}};
  }
  std::vector<DType> precisions = {opened_device.precision};
  if (device.precision.empty() && opened_device.precision != DType::f32) precisions.push_back(DType::f32);
  return enumerate_cases(collect_distinct_nodes(workloads, precisions, opened_device.fp8),
                         opened_device.variant_registry);
}

void add_profiler_options(Command& command, DeviceSettings& settings) {
  command
      .add_flag("--line-info", "Compile with line information so that Nsight Compute can show source lines",
                settings.kernels.line_info)
      .add_flags(Option::transient);
  command
      .add_flag("--no-graphs", "Disable CUDA graphs and launch each kernel in its own NVTX range",
                settings.kernels.disable_cuda_graphs)
      .add_flags(Option::transient);
}

void add_training_hook_options(Command& command, TrainingHookSettings& settings) {
  command.begin_section("Kernel development");
  command
      .add_flag("--watch", "Watch --kernels DIR, and check and hot-reload each kernel when it is saved",
                settings.watch_kernels)
      .add_flags(Option::transient);
  command
      .add_number("--watch-limit", {0.001, 1e6}, "Timeout in seconds for checking a modified kernel",
                  settings.watch_timeout_seconds)
      .add_flags(Option::transient);
  command
      .add_number("--capture-step", kPositiveRange, "Training step at which to start the profiler capture range",
                  settings.capture_start_step)
      .add_flags(Option::transient);
  command
      .add_number("--capture-steps", kPositiveRange, "Number of steps in the profiler capture range",
                  settings.capture_step_count)
      .add_flags(Option::transient);
}

namespace {

void add_kernels_command(Command& root) {
  Command& kernels =
      root.add_subcommand("kernels", "Kernel tools: export, compile, check, benchmark and tune the CUDA kernels",
                          "kiln kernels export my-kernels\n"
                          "kiln kernels compile norm_forward --kernels my-kernels --arch sm_90");
  add_kernel_source_commands(kernels);
  add_kernel_compile_command(kernels);
  add_kernel_check_command(kernels);
  add_kernel_timing_commands(kernels);
  add_kernel_run_command(kernels);
}

const Registration kernels_registration(100, add_kernels_command);

}  // namespace
}  // namespace kiln::cli
