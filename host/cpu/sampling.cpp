// SIMD version of the sampler in ops/inference/sampling.cpp. Sums the weights per block of kBlockSize tokens, then
// scans only the selected block.
#include "math/sampling.h"

#include <numeric>

#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

constexpr i64 kBlockSize = 256;

/// Inverse CDF search: returns the last index with a nonzero weight whose exclusive prefix sum is <= `threshold`, and
/// subtracts that prefix sum from `threshold`.
i64 search_cdf(std::span<const float> weights, double& threshold) {
  i64 selected_index = 0;
  double remaining = threshold;
  for (i64 i = 0; i < std::ssize(weights) && remaining >= 0; remaining -= weights[i++]) {
    if (weights[i] == 0) continue;
    selected_index = i;
    threshold = remaining;
  }
  return selected_index;
}

i32 sample_token(std::span<const float> logit_row, const SamplingSettings& settings, u64 key, i32 position) {
  const float* logits = logit_row.data();
  const i64 vocab_size = std::ssize(logit_row);
  if (std::isnan(simd_sum(vocab_size, [=](i64 i) { return 0 * logits[i]; }))) return kNoToken;
  const float max_logit = simd_max(logits, vocab_size);
  const float inverse_temperature = settings.get_inverse_temperature();
  if (inverse_temperature == 0)
    return static_cast<i32>(std::find(logit_row.begin(), logit_row.end(), max_logit) - logit_row.begin());

  std::vector<float> weights(vocab_size);
  simd_for(vocab_size, [=, weight = weights.data()](i64 i) {
    const float exponent = (logits[i] - max_logit) * inverse_temperature;
    weight[i] = exp_clamped(exponent) * (exponent < kMinExponent ? 0.0F : 1.0F);
  });
  const auto get_block = [&](i64 block_index) {
    return std::span(weights).subspan(block_index * kBlockSize,
                                      std::min(kBlockSize, vocab_size - block_index * kBlockSize));
  };
  std::vector<float> block_masses(ceil_div(vocab_size, kBlockSize));
  // Zeroes the weights of tokens whose logit is below `min_logit`, updates `block_masses` and returns the total mass.
  const auto filter_logits = [&](float min_logit) {
    simd_for(vocab_size, [=, weight = weights.data()](i64 i) { weight[i] *= logits[i] >= min_logit ? 1.0F : 0.0F; });
    for (i64 block_index = 0; block_index < std::ssize(block_masses); ++block_index) {
      const std::span block_weights = get_block(block_index);
      block_masses[block_index] = simd_sum(std::ssize(block_weights), [=](i64 i) { return block_weights[i]; });
    }
    return std::accumulate(block_masses.begin(), block_masses.end(), 0.0);
  };
  double mass = filter_logits(settings.compute_top_k_threshold(logit_row));
  const double top_p_mass = settings.top_p * mass;
  for (i32 attempt = 0;; ++attempt) {
    double threshold = random_uniform(key, position, attempt) * mass;
    const i64 block_index = search_cdf(block_masses, threshold);
    const auto token = static_cast<i32>(block_index * kBlockSize + search_cdf(get_block(block_index), threshold));
    if (settings.top_p >= 1) return token;
    mass = filter_logits(std::nextafter(logits[token], INFINITY));
    if (mass < top_p_mass || mass == 0) return token;
  }
}

}  // namespace

void run_simd(const SampleToken& op, const BufferTable& memory) {
  op.run_with_sampler(
      memory, [](std::span<const float> logits, const SamplingSettings& settings, u64 key, i32 position) {
        i32 token = 0;
        dispatch_simd([&](i64 /*unused*/) { token = sample_token(logits, settings, key, position); }, 0);
        return token;
      });
}

}  // namespace kiln::cpu
