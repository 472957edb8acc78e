// Chooses the micro-batch size and activation recomputation level that fit in device memory.
#pragma once

#include "graph/plan.hpp"
#include "model/training_program.hpp"
#include "optim/schedule.hpp"
#include "runtime/batch_shape.hpp"
#include "runtime/device.hpp"

namespace kiln {

/// Returns the free device memory divided by the number of ranks on the device, capped at --memory-limit.
i64 get_available_memory_bytes(const Device& device);

template <class Candidate>
struct SizedPlan {
  i64 size;
  Candidate candidate;
  bool fits;
};

/// Binary-searches [min_size, max_size] for the largest size whose `build_plan(size)` satisfies `fits_in_memory`.
/// Returns the plan for `min_size` if none does. If `max_size` fits, it builds only that plan.
template <class BuildPlan, class FitsInMemory>
auto find_largest_fitting_plan(i64 min_size, i64 max_size, BuildPlan build_plan, FitsInMemory fits_in_memory) {
  const auto try_size = [&](i64 size) {
    auto candidate = build_plan(size);
    const bool fits = fits_in_memory(candidate);
    return SizedPlan<decltype(candidate)>{size, std::move(candidate), fits};
  };
  auto best = try_size(max_size);
  if (!best.fits && min_size < max_size) best = try_size(min_size);
  for (i64 exceeding_size = max_size; best.fits && exceeding_size - best.size > 1;) {
    if (auto middle = try_size((best.size + exceeding_size) / 2); middle.fits) {
      best = std::move(middle);
    } else {
      exceeding_size = middle.size;
    }
  }
  return best;
}

struct TrainingPlan {
  TrainingProgram training_program;
  Plan plan;
};

/// Builds the training program and its memory plan. Unless `micro_batch_size` is set, splits each rank's batch into
/// the fewest equal micro-batches that fit in memory, with gradient accumulation. Enables activation recomputation only
/// if the smallest allowed micro-batch does not fit without it.
TrainingPlan plan_training(const ModelConfig& config, const BatchShape& global_shape, const Device& device, u64 seed,
                           const OptimizerSettings& optimizer_settings = {});

}  // namespace kiln
