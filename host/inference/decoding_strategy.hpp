// Decoding strategies: sampling and beam search. A strategy owns a range of Decoder slots until it finishes.
#pragma once

#include "inference/decoder.hpp"
#include "inference/sequence_output.hpp"

namespace kiln {

struct DecodingSettings {
  StopCriteria stop_criteria;
  SamplingSettings sampling;
  i64 seed = 1;
  i64 num_samples = 1;  // Output sequences per prompt.
  i64 num_beams = 1;    // Above 1, only the repetition penalty of `sampling` applies.
  double length_penalty = 1;
};

/// The decoder slots and settings of a strategy. The referenced objects must outlive the strategy.
struct DecodingContext {
  Decoder& decoder;
  i64 first_slot;
  const DecodingSettings& settings;
  const Tokenizer* tokenizer;  // May be null.
};

class DecodingStrategy {
 public:
  virtual ~DecodingStrategy() = default;

  /// Consumes the result of a decode step and extends the sequences. When finished, clears its slots and returns false.
  virtual bool process_step() = 0;

  /// Returns the output that can no longer change. Beam search returns none until it finishes.
  [[nodiscard]] virtual std::span<const SequenceOutput> get_outputs() const = 0;
};

/// Returns the number of token IDs that may be generated. The model's vocabulary can be larger than the tokenizer's.
i64 get_sampled_vocab_size(i64 vocab_size, const Tokenizer* tokenizer);

/// Samples one sequence in one slot. The decoder must have a sampler_config. The random numbers depend only on
/// `rng_key`.
std::unique_ptr<DecodingStrategy> make_sampling_strategy(const DecodingContext& context, std::span<const i32> prompt,
                                                         u64 rng_key);

/// Finds the `num_samples` best sequences, in descending order of score, using `num_beams` slots.
std::unique_ptr<DecodingStrategy> make_beam_search(const DecodingContext& context, std::span<const i32> prompt);

}  // namespace kiln
