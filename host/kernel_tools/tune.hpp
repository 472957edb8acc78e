#pragma once

#include "cuda/jit/tunables.hpp"
#include "kernel_tools/selection.hpp"

namespace kiln {

struct TuneTrial {
  cuda::TuningConfig tuning;
  double seconds = 0;          // per step, summed over the ops that use the source file
  std::string discard_reason;  // empty unless the trial was discarded
};

struct TuneResult {
  std::vector<TuneTrial> trials;  // trials[0] is the current configuration
  size_t best_index = 0;
};

/// Times every configuration of the tunable parameters in `source` on `cases`. Selects the fastest that passes the
/// correctness check on `cases` and on the edge-case shapes, if it is at least 1% faster than the current one.
TuneResult tune_source(const Device& device, const std::string& source, const std::vector<CountedCase>& cases,
                       double warmup_seconds);

}  // namespace kiln
