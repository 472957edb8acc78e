#include "ops/inference/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "math/sampling.h"
#include "ops/layers/embedding.hpp"

namespace kiln {
namespace {

/// Implements top-p by rejection sampling, without sorting. A sampled token is accepted if the total mass of the more
/// probable tokens is less than top_p_mass. Otherwise those tokens contain the whole top-p set, so sampling is repeated
/// among them only.
i32 sample_token(std::span<const float> logits, const SamplingSettings& settings, u64 rng_key, i32 position) {
  if (!std::all_of(logits.begin(), logits.end(), [](float logit) { return std::isfinite(logit); })) return kNoToken;
  const auto max_logit = std::max_element(logits.begin(), logits.end());
  const float inverse_temperature = settings.get_inverse_temperature();
  if (inverse_temperature == 0) return static_cast<i32>(max_logit - logits.begin());

  std::vector<float> weights(logits.size());
  std::transform(logits.begin(), logits.end(), weights.begin(),
                 [&](float logit) { return std::exp((logit - *max_logit) * inverse_temperature); });
  const auto apply_logit_threshold = [&](float min_logit) {
    for (size_t i = 0; i < logits.size(); ++i) weights[i] = logits[i] >= min_logit ? weights[i] : 0;
    return std::accumulate(weights.begin(), weights.end(), 0.0);
  };
  double mass = apply_logit_threshold(settings.compute_top_k_threshold(logits));
  const double top_p_mass = settings.top_p * mass;
  for (i32 attempt = 0;; ++attempt) {
    // cumulative_mass is summed in the same order as mass, so it exceeds target_mass at a token with nonzero weight.
    const double target_mass = random_uniform(rng_key, position, attempt) * mass;
    i32 token = 0;
    for (double cumulative_mass = weights[0]; cumulative_mass <= target_mass;) cumulative_mass += weights[++token];
    if (settings.top_p >= 1) return token;
    mass = apply_logit_threshold(std::nextafter(logits[token], INFINITY));
    if (mass < top_p_mass || mass == 0) return token;
  }
}

}  // namespace

float SamplingSettings::get_inverse_temperature() const {
  return temperature == 0 ? 0
                          : static_cast<float>(std::min<double>(1 / temperature, std::numeric_limits<float>::max()));
}

float SamplingSettings::compute_top_k_threshold(std::span<const float> logits) const {
  if (top_k == 0 || top_k >= std::ssize(logits)) return -INFINITY;
  std::vector<float> top_logits(top_k);
  std::partial_sort_copy(logits.begin(), logits.end(), top_logits.begin(), top_logits.end(), std::greater());
  return top_logits.back();
}

void apply_repetition_penalty(std::span<float> scores, std::span<const i32> previous_tokens, double penalty) {
  if (penalty == 1) return;
  std::vector<i32> tokens(previous_tokens.begin(), previous_tokens.end());
  std::sort(tokens.begin(), tokens.end());
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  for (const i32 token : tokens) scores[token] = penalize_score(scores[token], static_cast<float>(penalty));
}

Operands RepetitionPenalty::get_operands() {
  return {{"sequences", &sequences, Access::read},
          {"positions", &positions, Access::read},
          {"logits", &logits, Access::update}};
}

void RepetitionPenalty::run_reference(const BufferTable& memory) const {
  for (i64 slot = 0; slot < logits.row_count; ++slot) {
    apply_repetition_penalty(
        std::span(memory.get_pointer(logits.slice_rows(slot, 1)), logits.column_count),
        std::span(memory.get_pointer<i32>(sequences.slice_rows(slot, 1)), memory.get_pointer<i32>(positions)[slot] + 1),
        penalty);
  }
}

void RepetitionPenalty::make_test_indices(const BufferTable& memory) const {
  fill_random_indices(memory, sequences, logits.column_count);
  fill_random_indices(memory, positions, sequences.column_count - 1);
}

Operands SampleToken::get_operands() {
  return {{"logits", &logits, Access::read},
          {"rng_keys", &rng_keys, Access::read},
          {"max_positions", &max_positions, Access::read},
          {"tokens", &tokens, Access::update},
          {"positions", &positions, Access::update},
          {"sequences", &sequences, Access::update}};
}

void SampleToken::run_reference(const BufferTable& memory) const { run_with_sampler(memory, sample_token); }

void SampleToken::run_with_sampler(const BufferTable& memory, SampleFunction sample_function) const {
#pragma omp parallel for if (logits.row_count > 1)
  for (i64 slot = 0; slot < logits.row_count; ++slot) {
    i32& position = memory.get_pointer<i32>(positions)[slot];
    const i32 token = sample_function(std::span(memory.get_pointer(logits.slice_rows(slot, 1)), sampled_vocab_size),
                                      settings, memory.get_pointer<u64>(rng_keys)[slot], position);
    memory.get_pointer<i32>(sequences)[slot * sequences.column_count + position + 1] = token;
    if (token == kNoToken || position >= memory.get_pointer<i32>(max_positions)[slot]) continue;
    memory.get_pointer<i32>(tokens)[slot] = token;
    ++position;
  }
}

void SampleToken::make_test_indices(const BufferTable& memory) const {
  fill_random_indices(memory, positions, sequences.column_count - 1);
  std::fill_n(memory.get_pointer<i32>(max_positions), max_positions.row_count, sequences.column_count - 2);
}

void SampleToken::make_test_inputs(const BufferTable& memory) const {
  // Match the spread and the negative offset of a trained model's logits.
  for (float& logit : std::span(memory.get_pointer(logits), logits.size())) logit = 3 * logit - 100;
}

}  // namespace kiln
