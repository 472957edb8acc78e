#pragma once

#include "data/batches.hpp"
#include "model/eval_program.hpp"
#include "runtime/device.hpp"
#include "runtime/model_files.hpp"

namespace kiln {

/// Computes the loss of each sequence of a batch, without gradients.
class LossEvaluator {
 public:
  /// `shapes` must be sorted by ascending seq_len. Their batch sizes are reduced in proportion until the program fits
  /// in memory.
  LossEvaluator(const Device& device, const Model& model, const std::vector<MicroBatchConfig>& shapes);

  /// Returns the shortest length bucket that holds `seq_len` input tokens.
  [[nodiscard]] const EvalProgram::EvalGraph& find_bucket(i64 seq_len) const;

  /// Returns each sequence's loss, summed over its targets. `batch` must have a bucket's seq_len, and at most its batch
  /// size.
  [[nodiscard]] std::vector<double> compute_sequence_losses(Batch batch) const;

 private:
  EvalProgram eval_program_;
  Executable executable_;
};

}  // namespace kiln
