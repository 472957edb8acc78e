// The subcommands of `kiln kernels` and their shared options.
#pragma once

#include "cli/options.hpp"
#include "kernel_tools/selection.hpp"

namespace kiln::cli {

struct KernelToolOptions {
  std::vector<std::string> name_filters;
  std::string model;
  std::string model_config_json;  // --description: JSON text that replaces --model
  BatchShape shape{.batch_size = 8};
  DeviceSettings device;
  OptimizerKind optimizer_kind = OptimizerKind::adamw;
  bool json = false;

  void add_options(Command& command);

  /// Opens the device. With kernel overrides, rejects a fallback from --device auto to the CPU.
  [[nodiscard]] Device open_checked_device() const;

  /// Returns the config from --description or --model, by default that of gpt2-124m.
  [[nodiscard]] ModelConfig load_model_config() const;

  /// Returns every variant of the model's training and generation ops. With `use_edge_cases` and no model specified,
  /// uses the edge-case workloads instead. Without --precision, covers both the device's default precision and fp32.
  [[nodiscard]] std::vector<OpCase> make_cases(const Device& opened_device, bool use_edge_cases) const;
};

/// Adds --line-info and --no-graphs.
void add_profiler_options(Command& command, DeviceSettings& settings);

/// Adds the `train` options for kernel development: --watch and the profiler capture range.
void add_training_hook_options(Command& command, TrainingHookSettings& settings);

void add_kernel_source_commands(Command& kernels);
void add_kernel_compile_command(Command& kernels);
void add_kernel_check_command(Command& kernels);
void add_kernel_timing_commands(Command& kernels);
void add_kernel_run_command(Command& kernels);

}  // namespace kiln::cli
