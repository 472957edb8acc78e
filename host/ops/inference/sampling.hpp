// Sampling ops. They select each sequence's next token on the device, so that consecutive decode steps need no
// synchronization with the host.
#pragma once

#include <span>

#include "ops/tensor.hpp"

namespace kiln {

struct SamplingSettings {
  double temperature = 0.8;  // 0 selects greedy decoding
  i64 top_k = 0;             // 0 disables top-k filtering
  double top_p = 1;
  double repetition_penalty = 1;

  /// 1 / temperature, clamped to the maximum float; 0 for greedy decoding.
  [[nodiscard]] float get_inverse_temperature() const;

  /// The k-th largest logit, or -infinity if top-k keeps every token.
  [[nodiscard]] float compute_top_k_threshold(std::span<const float> logits) const;
  bool operator==(const SamplingSettings&) const = default;
};

/// Penalizes each distinct token of `previous_tokens` once: divides a positive score by `penalty` and multiplies a
/// negative score by it.
void apply_repetition_penalty(std::span<float> scores, std::span<const i32> previous_tokens, double penalty);

/// Applies the repetition penalty to each slot's logits, for the tokens sequences[slot][0..positions[slot]].
struct RepetitionPenalty {
  static constexpr std::string_view name = "repetition_penalty";
  Tensor sequences;  // token ids, [slot_count, max_seq_len + 1]
  Tensor positions;  // [slot_count]
  Tensor logits;     // fp32 [slot_count, padded vocabulary size]
  float penalty = 1;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const RepetitionPenalty&) const = default;
};

/// Samples one token per slot with temperature, then top-k, then top-p; tokens with equal logits are kept or filtered
/// together. Writes it to sequences[slot][positions[slot] + 1]. Then, unless it is kNoToken or positions[slot] has
/// reached max_positions[slot], also writes it to tokens[slot] and increments positions[slot].
struct SampleToken {
  static constexpr std::string_view name = "sample";
  Tensor logits;               // fp32 [slot_count, padded vocabulary size]
  Tensor rng_keys;             // [slot_count, 2]: one u64 per slot; the random numbers depend on it and on the position
  Tensor max_positions;        // [slot_count]: each less than max_seq_len
  Tensor tokens, positions;    // [slot_count]: the inputs of the next decode step
  Tensor sequences;            // token ids, [slot_count, max_seq_len + 1]
  i64 sampled_vocab_size = 0;  // only token ids below this are sampled
  SamplingSettings settings;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;

  /// Samples the token of one slot. run_with_sampler() runs the op with such a function.
  using SampleFunction = i32 (*)(std::span<const float> logits, const SamplingSettings& settings, u64 rng_key,
                                 i32 position);
  void run_with_sampler(const BufferTable& memory, SampleFunction sample_function) const;
  bool operator==(const SampleToken&) const = default;
};

}  // namespace kiln
