#pragma once

#include "optim/sharding.hpp"

namespace kiln {

/// Sums gradients across ranks in buckets. Each rank receives the sums for the parameters that it updates.
class GradientReducer {
 public:
  /// All parameters must already be declared. With 1-bit compression, their buffers are padded so that each rank's
  /// shard of a bucket is a multiple of the compression block size. This is `hidden_size` (at least 128, rounded up
  /// to a multiple of 32), which is one column of most matrices in Hugging Face's layout.
  GradientReducer(Program& program, const ParameterRegistry& parameters, const DataParallelConfig& data_parallel_config,
                  i64 hidden_size);

  /// Inserts each bucket's ops into the most recent graph, directly after the last op that accesses its gradients.
  void record_reduction(Program& program) const;

  /// Records zeroing of the gradient elements that `micro_step` never writes. Later micro-steps need them to be zero,
  /// and 1-bit compression does not preserve zeros. Call this before recording the optimizer update.
  void record_zero_unwritten_gradients(Program& program, const OpGraph& micro_step) const;

  /// Returns this rank's accumulated compression error. The tensor is absent without 1-bit compression.
  [[nodiscard]] const Tensor& get_error_feedback() const { return error_feedback_; }

 private:
  struct Bucket {
    Tensor gradients;
    std::vector<Op> ops;
  };

  void plan_reduce_scatter(Program& program);
  void plan_compressed_all_reduce(Program& program, i64 block_size);
  [[nodiscard]] i64 count_buckets(i64 element_count) const;

  const ParameterRegistry& parameters_;
  DataParallelConfig data_parallel_config_;
  std::vector<Bucket> buckets_;
  Tensor error_feedback_;
};

}  // namespace kiln
