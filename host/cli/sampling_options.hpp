#pragma once

#include "cli/options.hpp"
#include "ops/inference/sampling.hpp"

namespace kiln::cli {

/// The valid batch sizes for generation, in sequences.
constexpr NumberRange kGenerationBatchSizeRange{1, 65536};

inline void add_sampling_options(Command& command, SamplingSettings& sampling) {
  command.add_number("--temperature", {0, 1e6}, "Sampling temperature; 0 selects greedy decoding",
                     sampling.temperature);
  command.add_number("--top-k", kNonNegativeRange,
                     "Sample from only the N most probable tokens; 0 disables top-k filtering", sampling.top_k);
  command.add_number("--top-p", {0, 1},
                     "Nucleus sampling: keep the smallest set of tokens whose cumulative probability reaches X",
                     sampling.top_p);
  command.add_number("--repetition-penalty", {0.01, 100},
                     "Repetition penalty; values above 1 penalize tokens already in the context",
                     sampling.repetition_penalty);
}

}  // namespace kiln::cli
