#include "optim/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace kiln {
namespace {

constexpr i64 kMaxWarmupStages = 256;

double compute_base_learning_rate(const OptimizerSettings& settings, i64 step) {
  const double peak_learning_rate = settings.learning_rate;
  if (step <= settings.warmup_steps)
    return peak_learning_rate * static_cast<double>(step) / static_cast<double>(settings.warmup_steps);
  const i64 decay_start_step =
      std::max({settings.warmup_steps, i64{1},
                settings.lr_schedule == LrSchedule::wsd ? settings.total_steps - settings.decay_steps : 0});
  if (settings.lr_schedule == LrSchedule::constant || step <= decay_start_step) return peak_learning_rate;
  const double progress =
      std::min(1.0, static_cast<double>(step - decay_start_step) /
                        static_cast<double>(std::max<i64>(settings.total_steps - decay_start_step, 1)));
  const double decay_factor =
      settings.lr_schedule == LrSchedule::cosine ? (1 + std::cos(std::numbers::pi * progress)) / 2 : 1 - progress;
  return settings.min_learning_rate + (peak_learning_rate - settings.min_learning_rate) * decay_factor;
}

}  // namespace

i64 BatchSizeSchedule::count_sequences_through(i64 step) const {
  // If initial_batch_size divides batch_size, each stage's size is a multiple of it, so micro-batches are full.
  const i64 stage_count =
      warmup_steps > 0 ? std::min(ceil_div(batch_size, initial_batch_size) - 1, kMaxWarmupStages) : 0;
  i64 sequence_count = 0;
  i64 counted_steps = 0;
  for (i64 stage = 0; stage < stage_count && counted_steps < step; ++stage) {
    const i64 stage_end_step = std::min(step, ceil_div(warmup_steps * (stage + 1), stage_count));
    sequence_count += (stage_end_step - counted_steps) *
                      (initial_batch_size + (batch_size - initial_batch_size) * stage / stage_count);
    counted_steps = stage_end_step;
  }
  return sequence_count + (step - counted_steps) * batch_size;
}

i64 BatchSizeSchedule::compute_step_count(i64 sequence_count) const {
  i64 low = 0;
  i64 high = ceil_div(sequence_count, initial_batch_size);
  while (high - low > 1) {
    const i64 middle = (low + high) / 2;
    (middle - warmup_steps >= ceil_div(sequence_count, batch_size) || count_sequences_through(middle) >= sequence_count
         ? high
         : low) = middle;
  }
  return high;
}

double OptimizerSettings::get_learning_rate(i64 step) const {
  const double batch_fraction = static_cast<double>(batch_size_schedule.get_batch_size(step)) /
                                static_cast<double>(batch_size_schedule.batch_size);
  return compute_base_learning_rate(*this, step) * std::pow(batch_fraction, static_cast<double>(lr_batch_scaling) / 2);
}

StepState OptimizerSettings::make_step_state(i64 step) const {
  const auto compute_bias_correction = [&](double beta) {
    return static_cast<float>(1 - std::pow(beta, static_cast<double>(step)));
  };
  return {.step = static_cast<u64>(step),
          .learning_rate = static_cast<float>(get_learning_rate(step)),
          .beta1 = beta1,
          .beta2 = beta2,
          .epsilon = epsilon,
          .weight_decay = weight_decay,
          .bias_correction1 = compute_bias_correction(beta1),
          .bias_correction2 = compute_bias_correction(beta2),
          .max_grad_norm = max_grad_norm,
          .muon_learning_rate =
              learning_rate > 0 ? static_cast<float>(muon_learning_rate * get_learning_rate(step) / learning_rate) : 0,
          .muon_momentum = muon_momentum};
}

float OptimizerSettings::get_ema_update_rate(i64 step) const {
  return static_cast<float>((1 - ema_decay) / (1 - std::pow(ema_decay, static_cast<double>(step))));
}

}  // namespace kiln
