#include "data/batches.hpp"

#include <algorithm>
#include <bit>

#include "base/error.hpp"
#include "math/random.h"
#include "ops/layers/loss.hpp"

namespace kiln {
namespace {

/// A keyed permutation of [0, count): a Feistel network with cycle walking (reapplied until the result is in range).
i64 permute_index(i64 index, i64 count, u64 key) {
  const int half_bit_count = static_cast<int>(std::bit_width(static_cast<u64>(count)) + 1) / 2;
  const u64 mask = (u64{1} << half_bit_count) - 1;
  auto value = static_cast<u64>(index);
  do {
    for (u64 round = 0; round < 6; ++round) {
      const u64 low = value & mask;
      value =
          (low << half_bit_count) | ((value >> half_bit_count) ^ (random_bits(random_bits(key, round), low) & mask));
    }
  } while (value >= static_cast<u64>(count));
  return static_cast<i64>(value);
}

}  // namespace

i64 Batch::count_loss_tokens() const {
  return std::ssize(targets) - std::count(targets.begin(), targets.end(), kIgnoreIndex);
}

void Batch::append_sequence(std::span<const i32> window) {
  const size_t end = inputs.size() + seq_len;
  inputs.insert(inputs.end(), window.begin(), window.end() - 1);
  targets.insert(targets.end(), window.begin() + 1, window.end());
  inputs.resize(end, 0);
  targets.resize(end, kIgnoreIndex);
}

void Batch::append_sequence(const TokenDataset& dataset, i64 start_index, i64 token_count) {
  std::vector<i32> window(token_count);
  dataset.read_tokens(start_index, window);
  append_sequence(window);
  dataset.read_targets(start_index + 1, std::span(targets).last(seq_len).first(token_count - 1));
}

ShuffledSequenceSampler::ShuffledSequenceSampler(TokenDataset dataset, i64 seq_len, u64 seed)
    : dataset_(std::move(dataset)),
      seq_len_(seq_len),
      rng_key_(derive_rng_key(seed, RandomStream::data)),
      // One sequence fewer than would fit, so that the epoch's offset can take every value modulo seq_len.
      sequences_per_epoch_(std::max<i64>(dataset_.size() / seq_len - 1, 1)) {
  if (dataset_.size() <= seq_len) {
    throw_invalid_input(
        "the training data has {} tokens, but sequence length {} requires at least {}; add data or reduce --seq",
        dataset_.size(), seq_len, seq_len + 1);
  }
}

Batch ShuffledSequenceSampler::get_batch(i64 first_sequence_index, i64 batch_size) const {
  Batch batch{seq_len_};
  const auto offset_count = static_cast<u64>(dataset_.size() - sequences_per_epoch_ * seq_len_);
  for (i64 sequence_index = first_sequence_index; sequence_index < first_sequence_index + batch_size;
       ++sequence_index) {
    const u64 key = random_bits(rng_key_, get_epoch(sequence_index));
    const i64 window_index = permute_index(sequence_index % sequences_per_epoch_, sequences_per_epoch_, key);
    batch.append_sequence(dataset_, static_cast<i64>(key % offset_count) + seq_len_ * window_index, seq_len_ + 1);
  }
  return batch;
}

Batch make_sequential_batch(const TokenDataset& dataset, i64 seq_len, i64 first_sequence_index, i64 batch_size) {
  Batch batch{seq_len};
  for (i64 start = first_sequence_index * seq_len;
       start < (first_sequence_index + batch_size) * seq_len && start + 1 < dataset.size(); start += seq_len) {
    batch.append_sequence(dataset, start, std::min(seq_len + 1, dataset.size() - start));
  }
  return batch;
}

}  // namespace kiln
