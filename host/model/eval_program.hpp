#pragma once

#include "model/training_program.hpp"

namespace kiln {

/// Computes per-token losses for evaluation. There is one graph per shape, so short sequences are not padded to
/// the maximum sequence length.
struct EvalProgram : ModelProgram {
  struct EvalGraph {
    BatchInputs batch_inputs;
    Tensor losses;  // fp32 [batch_size * seq_len]; 0 where the target is kIgnoreIndex
    GraphId graph_id;
  };

  std::vector<EvalGraph> eval_graphs;

  /// `shapes` must not be empty, and all must have the same precision.
  EvalProgram(const ModelConfig& config, const std::vector<MicroBatchConfig>& shapes, u64 seed,
              bool int8_weights = false);
};

}  // namespace kiln
