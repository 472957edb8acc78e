// A program has static shapes, so sequences of any length are padded to one of a few bucket lengths.
#pragma once

#include "model/training_program.hpp"
#include "runtime/device.hpp"

namespace kiln {

/// Returns the padded length for a sequence of `length` tokens, at most `max_seq_len`. On a GPU each bucket compiles
/// its own kernels and padding is cheap, so buckets are coarse. On the CPU the reverse holds, so they are fine-grained.
i64 get_bucket_length(i64 length, i64 max_seq_len, const Device& device);

/// Returns one shape per bucket that `lengths` uses, shortest first. Each batch size is the minimum of the saturating
/// batch size, `max_batch_size`, and the bucket's sequence count (rounded up to a power of two on a GPU).
std::vector<MicroBatchConfig> make_bucket_shapes(std::span<const i64> lengths, i64 max_seq_len, i64 max_batch_size,
                                                 const Device& device);

/// Returns the batch size above which the throughput of a forward pass with `seq_len` stops increasing.
i64 get_saturating_batch_size(i64 seq_len, const Device& device);

}  // namespace kiln
