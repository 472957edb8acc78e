#pragma once

#include "kernel_tools/selection.hpp"
#include "kernel_tools/timing.hpp"
#include "runtime/model_files.hpp"

namespace kiln {

struct TimedCase : OpCase {
  double seconds = 0;
};

struct Profile {
  std::vector<TimedCase> ops;  // the ops of one training step, in execution order
  double step_seconds = 0;     // duration of the same step when run as in training
  Roofline roofline;
};

/// Times each op within real training steps, so that its data, cache state and clock frequency are realistic.
Profile profile_training_step(const Device& device, const Model& model, const BatchShape& shape,
                              OptimizerKind optimizer_kind);

/// Formats `profile` in the Chrome Trace Event format, which Perfetto opens.
std::string format_chrome_trace(const Profile& profile);

/// Returns "h.3" for the label "h.3.mlp.c_fc", "optimizer" for update ops, and the unchanged label for other ops.
std::string get_layer_name(const OpNode& node);

}  // namespace kiln
