#pragma once

#include "data/token_dataset.hpp"

namespace kiln {

/// Input tokens and next-token targets, both [batch_size, seq_len]. Targets equal to kIgnoreIndex are masked from the
/// loss.
struct Batch {
  i64 seq_len = 0;
  std::vector<i32> inputs, targets;

  [[nodiscard]] i64 get_batch_size() const { return std::ssize(inputs) / seq_len; }
  [[nodiscard]] i64 count_loss_tokens() const;

  /// Appends a sequence with inputs `window[:-1]` and targets `window[1:]`, padded to `seq_len` with masked targets.
  void append_sequence(std::span<const i32> window);

  /// Appends the window of `token_count` tokens at `start_index` of `dataset`. Targets in prompts are masked.
  void append_sequence(const TokenDataset& dataset, i64 start_index, i64 token_count);
};

/// An infinite stream of training sequences. Each epoch splits the dataset into windows at a new random offset and
/// shuffles them. A sequence is a pure function of the seed and its index, so there is no state to save or synchronize.
class ShuffledSequenceSampler {
 public:
  /// Throws if `dataset` has fewer than `seq_len` + 1 tokens.
  ShuffledSequenceSampler(TokenDataset dataset, i64 seq_len, u64 seed);

  [[nodiscard]] Batch get_batch(i64 first_sequence_index, i64 batch_size) const;
  [[nodiscard]] i64 get_epoch(i64 sequence_index) const { return sequence_index / sequences_per_epoch_; }
  [[nodiscard]] i64 get_sequences_per_epoch() const { return sequences_per_epoch_; }

 private:
  TokenDataset dataset_;
  i64 seq_len_;
  u64 rng_key_;
  i64 sequences_per_epoch_;
};

/// Returns up to `batch_size` consecutive sequences starting at `first_sequence_index`; empty past the end of
/// `dataset`. Over all batches, each of the `dataset.count_loss_tokens()` tokens is a target exactly once.
Batch make_sequential_batch(const TokenDataset& dataset, i64 seq_len, i64 first_sequence_index, i64 batch_size);

}  // namespace kiln
