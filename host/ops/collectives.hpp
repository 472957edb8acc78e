// Collective communication ops, and the 1-bit gradient compression used with them.
#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// An op that all ranks must run, in the same order. Consecutive collectives with the same label may run concurrently.
struct Collective {
  enum Kind {
    all_reduce_sum,  // every rank receives the elementwise sum
    all_reduce_max,  // every rank receives the elementwise maximum
    reduce_scatter,  // each rank receives the sum of its shard; its other values are unchanged
    all_gather,      // every rank receives each shard from the rank that owns it
    all_to_all,      // shard s of recv_buffer on rank r = shard r of values on rank s; shards have equal sizes
  };

  static constexpr std::string_view name = "collective";
  Kind kind = all_reduce_sum;
  Tensor values;
  std::vector<i64> shard_offsets;  // rank r's shard is the element range [shard_offsets[r], shard_offsets[r + 1])
  Tensor recv_buffer;

  /// Returns the shard of `tensor` that belongs to `rank`. `tensor` must have as many elements as `values`.
  [[nodiscard]] Tensor get_shard(const Tensor& tensor, i64 rank) const;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;

  /// The average number of bytes that each of `world_size` ranks sends with a ring algorithm.
  [[nodiscard]] i64 count_bytes_sent(i64 world_size) const;
  bool operator==(const Collective&) const = default;
};

/// Compresses each row of values + error_feedback as described in math/one_bit.h, and stores the quantization error
/// in error_feedback.
struct OneBitCompress {
  static constexpr std::string_view name = "one_bit_compress";
  Tensor values, error_feedback;
  Tensor codes;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const OneBitCompress&) const = default;
};

/// Decompresses one or more consecutive sets of codes and writes their elementwise sum to `values`.
struct OneBitDecompress {
  static constexpr std::string_view name = "one_bit_decompress";
  Tensor codes, values;

  [[nodiscard]] i64 get_partial_count() const { return codes.row_count / values.row_count; }

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const OneBitDecompress&) const = default;
};

}  // namespace kiln
