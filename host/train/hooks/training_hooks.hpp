#pragma once

#include <deque>

#include "train/hooks/kernel_watcher.hpp"
#include "train/train_settings.hpp"
#include "train/trainer.hpp"

namespace kiln {

/// Kernel development hooks for a training job: hot reloading of modified kernels and the profiler capture range.
class TrainingHooks {
 public:
  TrainingHooks(const TrainingHookSettings& settings, const Device& device, const ModelConfig& model_config,
                Trainer& trainer);

  /// Call before_step() before enqueuing a step, and after_step() when its result is available.
  void before_step(i64 step);
  void after_step(const StepResult& result);

 private:
  /// Only rank 0 watches the files. It broadcasts accepted sources, so all ranks reload them at the same step.
  [[nodiscard]] std::optional<KernelWatcher::ReloadResult> broadcast_result(
      std::optional<KernelWatcher::ReloadResult> result) const;
  void reload_kernels(const KernelWatcher::ReloadResult& result, i64 step);

  TrainingHookSettings settings_;
  const Device& device_;
  Trainer& trainer_;
  std::optional<KernelWatcher> watcher_;
  std::deque<double> recent_step_seconds_;
  i64 reload_step_ = 0;  // reset to 0 once the change in step time has been logged
  double baseline_step_seconds_ = 0;
};

}  // namespace kiln
