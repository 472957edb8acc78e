#include "runtime/micro_batch_planner.hpp"

#include <limits>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

/// Micro-batches with more tokens than these use more memory without increasing throughput.
constexpr i64 kCpuSaturationTokens = i64{1} << 13;
constexpr i64 kGpuSaturationTokens = i64{1} << 19;

}  // namespace

i64 get_available_memory_bytes(const Device& device) {
  constexpr i64 kUnlimited = std::numeric_limits<i64>::max();
  return std::min(device.memory_limit_bytes.value_or(kUnlimited),
                  device.backend ? device.backend->get_free_bytes() / device.ranks_per_device : kUnlimited);
}

TrainingPlan plan_training(const ModelConfig& config, const BatchShape& global_shape, const Device& device, u64 seed,
                           const OptimizerSettings& optimizer_settings) {
  const i64 local_batch_size = ceil_div(global_shape.batch_size, device.data_parallel_config.world_size);
  const BatchShape local_shape{local_batch_size, global_shape.seq_len,
                               std::min(global_shape.micro_batch_size, local_batch_size)};
  const auto build_plan = [&](i64 micro_batch_size, RecomputeLevel recompute_level) {
    TrainingProgram training_program(config,
                                     {micro_batch_size, local_shape.seq_len, device.precision, recompute_level,
                                      device.fp8, device.data_parallel_config, optimizer_settings.kind},
                                     micro_batch_size < local_shape.batch_size, seed);
    if (optimizer_settings.ema_decay > 0) training_program.enable_ema();
    Plan plan = make_plan(training_program.program, device.variant_registry);
    return TrainingPlan{std::move(training_program), std::move(plan)};
  };
  // Returns the smallest micro-batch size that needs no more micro-steps than `size_limit` does.
  const auto balance_micro_batch_size = [&](i64 size_limit) {
    return ceil_div(local_shape.batch_size, ceil_div(local_shape.batch_size, size_limit));
  };
  const i64 available_bytes = get_available_memory_bytes(device);
  // All ranks must choose the same plan, even if their available memory differs.
  const auto fits_in_memory = [&](const TrainingPlan& candidate_plan) {
    return !device.process_group->all_reduce_any(candidate_plan.plan.get_total_bytes() > available_bytes);
  };

  // A smaller micro-batch costs less than recomputation, so binary search the size before raising the level.
  const i64 saturating_size = balance_micro_batch_size(
      std::max<i64>((device.is_gpu() ? kGpuSaturationTokens : kCpuSaturationTokens) / local_shape.seq_len, 1));
  const i64 max_micro_batch_size = local_shape.micro_batch_size > 0 ? local_shape.micro_batch_size : saturating_size;
  const i64 min_micro_batch_size = std::max<i64>(local_shape.micro_batch_size, 1);
  for (const RecomputeLevel recompute_level :
       {RecomputeLevel::none, RecomputeLevel::mlp, RecomputeLevel::norms_and_qkv}) {
    auto largest = find_largest_fitting_plan(
        min_micro_batch_size, max_micro_batch_size, [&](i64 size) { return build_plan(size, recompute_level); },
        fits_in_memory);
    if (!largest.fits) continue;
    if (largest.size == max_micro_batch_size) return std::move(largest.candidate);
    TrainingPlan balanced_plan = build_plan(balance_micro_batch_size(largest.size), recompute_level);
    return std::move(fits_in_memory(balanced_plan) ? balanced_plan : largest.candidate);
  }
  TrainingPlan smallest_plan = build_plan(min_micro_batch_size, RecomputeLevel::norms_and_qkv);
  if (available_bytes == device.memory_limit_bytes && smallest_plan.plan.get_total_bytes() > available_bytes) {
    throw_invalid_input(
        "training needs at least {}, but --memory-limit allows {}; raise the limit, or use a smaller --micro-batch, "
        "--seq or model",
        format_bytes(smallest_plan.plan.get_total_bytes()), format_bytes(available_bytes));
  }
  return smallest_plan;  // Does not fit: `kiln plan` can print it, but creating an Executable from it fails.
}

}  // namespace kiln
