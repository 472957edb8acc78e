#pragma once

#include "inference/generate.hpp"

namespace kiln {

struct GenerationBenchmarkResult {
  double tokens_per_second = 0;    // Over all sequences of the median run, including prefill.
  double prefill_ms = 0;           // Median time from the start of a run to its first token.
  double first_token_seconds = 0;  // Measured from process start.
  i64 planned_memory_bytes = 0;
  i64 timed_run_count = 0;
};

/// Repeatedly generates from `settings.batch_size` random prompts for about `duration_seconds`, after one warmup run.
GenerationBenchmarkResult benchmark_generation(const Device& device, const Model& model,
                                               const GeneratorSettings& settings, i64 prompt_length,
                                               double duration_seconds);

}  // namespace kiln
