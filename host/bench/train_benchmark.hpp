#pragma once

#include "train/trainer.hpp"

namespace kiln {

struct TrainingBenchmarkResult {
  double step_ms = 0;  // Median over the timed steps.
  double tokens_per_second = 0;
  double first_step_seconds = 0;  // Measured from process start.
  i64 planned_memory_bytes = 0;
  i64 timed_step_count = 0;
  i64 sent_bytes = 0;  // Per rank and per step.
};

/// Returns a batch of uniformly random tokens.
Batch make_random_batch(const BatchShape& batch_shape, i64 vocab_size, u64 rng_key);

/// Returns small, constant learning rates, for training on random batches for an unknown number of steps.
OptimizerSettings make_benchmark_optimizer_settings(OptimizerKind optimizer_kind);

/// Times complete training steps for about `duration_seconds`, after a warmup. If `trace_path` is not empty, writes a
/// Chrome trace of one more step to it.
TrainingBenchmarkResult benchmark_training(const Device& device, const Model& model, const BatchShape& batch_shape,
                                           double duration_seconds, const fs::path& trace_path = {},
                                           OptimizerKind optimizer_kind = OptimizerKind::adamw);

}  // namespace kiln
