#include "train/hooks/training_hooks.hpp"

#include <set>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/statistics.hpp"
#include "cuda/lowering/registry.hpp"

namespace kiln {
namespace {

/// A reload is evaluated by comparing the next kStepsAfterReload step times with up to kMaxStepHistory earlier ones.
/// The check subprocess slows training, so the history must span much more time than one check.
constexpr i64 kStepsAfterReload = 20;
constexpr size_t kMaxStepHistory = 5000;

/// Builds a `kernels check` command at the job's shapes, for the job's kernels that a modification affects.
KernelWatcher::CheckCommandBuilder make_check_command_builder(const Device& device, const ModelConfig& model_config,
                                                              const Trainer& trainer) {
  const cuda::CudaBackend& gpu = device.get_cuda_backend("--watch");
  const Executable& executable = trainer.get_executable();
  std::set<std::string> used_sources;
  for (const cuda::KernelSpec& kernel : cuda::collect_kernel_specs(
           get_selected_variants(executable.get_program(), executable.get_plan()), gpu.get_compiler().target)) {
    used_sources.insert(kernel.source_path);
  }
  std::vector<std::string> base_command = {"/proc/self/exe",
                                           "kernels",
                                           "check",
                                           "--quiet",
                                           "--description=" + to_config_json(model_config).dump(),
                                           fmt::format("--batch={}", trainer.get_program().batch_inputs.batch_size),
                                           fmt::format("--seq={}", trainer.get_program().batch_inputs.seq_len),
                                           fmt::format("--device=cuda:{}", gpu.get_device_index()),
                                           fmt::format("--precision={}", device.get_precision_name()),
                                           "--kernels=" + gpu.get_compiler().sources.get_override_directory().string()};
  if (used_sources.contains("optimizer/muon_step.cu")) base_command.emplace_back("--optimizer=muon");
  if (gpu.get_compiler().line_info) base_command.emplace_back("--line-info");
  return [used_sources, base_command](const cuda::KernelSources& modified, const cuda::KernelSources& active) {
    std::vector<std::string> command = base_command;
    std::copy_if(used_sources.begin(), used_sources.end(), std::back_inserter(command),
                 [&](const auto& source) { return modified.has_changes(source, active); });
    if (command.size() > base_command.size()) return command;
    log_info("watch    the modification affects no kernel that this job uses");
    return std::vector<std::string>{};
  };
}

}  // namespace

TrainingHooks::TrainingHooks(const TrainingHookSettings& settings, const Device& device,
                             const ModelConfig& model_config, Trainer& trainer)
    : settings_(settings), device_(device), trainer_(trainer) {
  if (settings.capture_start_step > 0) std::ignore = device.get_cuda_backend("--capture-step");
  if (!settings.watch_kernels) return;
  const cuda::KernelSources& sources = device.get_cuda_backend("--watch").get_compiler().sources;
  if (sources.get_override_directory().empty())
    throw_invalid_input("--watch requires --kernels DIR; create it with `kiln kernels export DIR`");
  if (device.process_group->is_root())
    watcher_.emplace(sources, make_check_command_builder(device, model_config, trainer),
                     settings.watch_timeout_seconds);
  log_info("watch    {}: saved changes are compiled, checked and reloaded", sources.get_override_directory().string());
}

void TrainingHooks::before_step(i64 step) {
  const i64 capture_offset = settings_.capture_start_step > 0 ? step - settings_.capture_start_step : -1;
  if (capture_offset == 0 || capture_offset == settings_.capture_step_count)
    device_.get_cuda_backend("--capture-step").set_profiling(capture_offset == 0);
  if (!settings_.watch_kernels) return;
  const auto result = broadcast_result(watcher_ ? watcher_->poll_result() : std::nullopt);
  if (!result) return;
  if (result->accepted_sources) return reload_kernels(*result, step);
  log_info("watch    rejected {}; training continues with the previous kernels; {}", result->changed_files,
           result->error_message);
}

std::optional<KernelWatcher::ReloadResult> TrainingHooks::broadcast_result(
    std::optional<KernelWatcher::ReloadResult> result) const {
  ProcessGroup& process_group = *device_.process_group;
  ProcessGroup::StringMap texts;
  if (result && result->accepted_sources) {
    for (const auto& [path, source] : result->accepted_sources->get_files()) texts[path] = source.text;
  }
  texts = process_group.broadcast_map(texts);
  if (process_group.is_root() || texts.empty()) return result;
  cuda::KernelSources sources = device_.get_cuda_backend("--watch").get_compiler().sources;
  for (const auto& [path, text] : texts) sources = sources.copy_with_file(path, text);
  return KernelWatcher::ReloadResult{.accepted_sources = sources};
}

void TrainingHooks::reload_kernels(const KernelWatcher::ReloadResult& result, i64 step) {
  cuda::CudaBackend& gpu = device_.get_cuda_backend("--watch");
  const cuda::KernelSources previous_sources = gpu.get_compiler().sources;
  std::optional<std::string> error_message;
  try {
    gpu.set_sources(*result.accepted_sources);
    trainer_.rebind_kernels();
  } catch (const Error& error) {
    error_message = error.what();
  }
  if (device_.process_group->all_reduce_any(error_message.has_value())) {
    gpu.set_sources(previous_sources);
    if (!error_message) trainer_.rebind_kernels();
    log_info("watch    rejected {}; training continues with the previous kernels; {}", result.changed_files,
             error_message.value_or("another rank failed to load it"));
    return;
  }
  log_info("watch    {} passed its check and is active from step {}", result.changed_files, step);
  if (recent_step_seconds_.empty()) return;
  reload_step_ = step;
  baseline_step_seconds_ = compute_median({recent_step_seconds_.begin(), recent_step_seconds_.end()});
  recent_step_seconds_.clear();
}

void TrainingHooks::after_step(const StepResult& result) {
  if (!watcher_ || result.step <= reload_step_) return;
  recent_step_seconds_.push_back(result.duration_seconds);
  if (recent_step_seconds_.size() > kMaxStepHistory) recent_step_seconds_.pop_front();
  if (reload_step_ == 0 || result.step < reload_step_ + kStepsAfterReload) return;
  const double current_step_seconds = compute_median({recent_step_seconds_.begin(), recent_step_seconds_.end()});
  log_info("watch    step time changed from {:.3f} ms to {:.3f} ms ({:+.1f}%)", 1e3 * baseline_step_seconds_,
           1e3 * current_step_seconds, 100 * (current_step_seconds / baseline_step_seconds_ - 1));
  reload_step_ = 0;
}

}  // namespace kiln
