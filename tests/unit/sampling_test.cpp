// Compares tokens sampled on a device with the exact distribution computed by sorting the logits.
#include "math/sampling.h"

#include <cmath>
#include <numeric>

#include "graph/executable.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

/// Samples `samples_per_slot` tokens in each of `slot_count` slots, all from the same `logits`. The padding logits are
/// 1000, so they would dominate if the op did not exclude them.
std::vector<i32> sample_tokens(const Device& device, std::vector<float> logits, const SamplingSettings& settings,
                               i64 slot_count, i64 samples_per_slot) {
  const i64 vocab_size = std::ssize(logits);
  logits.resize(round_up(vocab_size + 1, 128), 1000);
  Program program;
  const auto make_i32_tensor = [&](i64 column_count) {
    return program.create_tensor("", Lifetime::persistent, DType::i32, slot_count, column_count);
  };
  const SampleToken op{
      .logits = program.create_tensor("", Lifetime::persistent, DType::f32, slot_count, std::ssize(logits)),
      .rng_keys = make_i32_tensor(2),
      .max_positions = make_i32_tensor(1),
      .tokens = make_i32_tensor(1),
      .positions = make_i32_tensor(1),
      .sequences = make_i32_tensor(samples_per_slot + 1),
      .sampled_vocab_size = vocab_size,
      .settings = settings};
  const size_t graph_index = program.begin_graph("sample");
  program.record_op("sample", op);
  const Executable executable(*device.backend, program, make_plan(program, device.variant_registry));
  std::vector<u64> keys(slot_count);
  std::iota(keys.begin(), keys.end(), 0);
  const std::vector<i32> limits(slot_count, static_cast<i32>(samples_per_slot - 1));
  executable.upload(op.rng_keys, std::span(keys));
  executable.upload(op.max_positions, std::span(limits));
  for (i64 slot = 0; slot < slot_count; ++slot) executable.upload(op.logits.slice_rows(slot, 1), std::span(logits));
  for (i64 sample_index = 0; sample_index < samples_per_slot; ++sample_index) executable.run_graph(graph_index);

  std::vector<i32> sequences(op.sequences.size());
  executable.download_async(op.sequences, std::span(sequences))();
  std::vector<i32> tokens;
  for (auto sequence = sequences.begin(); sequence != sequences.end(); sequence += samples_per_slot + 1)
    tokens.insert(tokens.end(), sequence + 1, sequence + 1 + samples_per_slot);
  return tokens;
}

/// Returns each token's probability after temperature, top-k and top-p. Requires `logits` without ties.
std::vector<double> compute_exact_probabilities(const std::vector<float>& logits, const SamplingSettings& settings) {
  std::vector<size_t> sorted_tokens(logits.size());
  std::iota(sorted_tokens.begin(), sorted_tokens.end(), 0);
  std::sort(sorted_tokens.begin(), sorted_tokens.end(), [&](size_t a, size_t b) { return logits[a] > logits[b]; });
  if (settings.top_k > 0) sorted_tokens.resize(settings.top_k);
  const auto compute_weight = [&](size_t token) {
    return std::exp((logits[token] - logits[sorted_tokens[0]]) / settings.temperature);
  };
  const double total_weight =
      std::transform_reduce(sorted_tokens.begin(), sorted_tokens.end(), 0.0, std::plus(), compute_weight);
  std::vector<double> probabilities(logits.size());
  double retained_weight = 0;
  for (const size_t token : sorted_tokens) {
    retained_weight += probabilities[token] = compute_weight(token);
    if (retained_weight >= settings.top_p * total_weight) break;
  }
  for (double& probability : probabilities) probability /= retained_weight;
  return probabilities;
}

/// Pearson's chi-squared test with a threshold of five standard deviations. Adjacent rare tokens are merged into bins
/// with an expected count of at least 20.
void check_sample_frequencies(const std::vector<i32>& tokens, const std::vector<double>& probabilities) {
  std::vector<double> counts(probabilities.size());
  for (const i32 token : tokens) ++counts.at(token);
  double chi_squared = 0;
  double bin_count = 0;
  double expected = 0;
  double observed = 0;
  double zero_probability_count = 0;
  for (size_t token = 0; token < probabilities.size(); ++token) {
    if (probabilities[token] == 0) zero_probability_count += counts[token];
    expected += probabilities[token] * static_cast<double>(tokens.size());
    observed += counts[token];
    if (expected < 20) continue;
    chi_squared += (observed - expected) * (observed - expected) / expected;
    ++bin_count;
    expected = observed = 0;
  }
  CHECK(zero_probability_count == 0);
  CHECK(chi_squared <= bin_count + 5 * std::sqrt(2 * bin_count));
}

void check_sampling_distributions(const Device& device, i64 vocab_size, i64 samples_per_slot) {
  std::vector<float> logits(vocab_size);
  for (i64 i = 0; i < vocab_size; ++i) logits[i] = 2 * random_normal(1, i) - 100;
  for (const SamplingSettings& settings : {SamplingSettings{.temperature = 1},
                                           {.temperature = 0.5},
                                           {.temperature = 1, .top_k = 7},
                                           {.temperature = 1e6, .top_k = 40},
                                           {.temperature = 0.8, .top_p = 0.9},
                                           {.temperature = 3, .top_p = 0.1},
                                           {.temperature = 1, .top_k = 40, .top_p = 0.75}}) {
    INFO(settings.temperature, " ", settings.top_k, " ", settings.top_p);
    check_sample_frequencies(sample_tokens(device, logits, settings, 100, samples_per_slot),
                             compute_exact_probabilities(logits, settings));
  }
}

void check_sampling_edge_cases(const Device& device) {
  const std::vector<float> logits = {-2, 0.5F, -1, 0, 0};
  for (const SamplingSettings& greedy : {SamplingSettings{.temperature = 0},
                                         {.temperature = 1e-30},
                                         {.temperature = 1e-300},
                                         {.temperature = 1, .top_k = 1},
                                         {.temperature = 1, .top_p = 0}}) {
    CHECK(sample_tokens(device, logits, greedy, 4, 50) == std::vector<i32>(200, 1));
  }
  CHECK(sample_tokens(device, {0, 3, 3}, {.temperature = 0}, 1, 1) == std::vector{1});
  // Top-k and top-p retain all tokens that tie at the threshold.
  const std::vector<double> three_way_tie = {0, 1 / 3.0, 0, 1 / 3.0, 1 / 3.0};
  check_sample_frequencies(sample_tokens(device, logits, {.temperature = 1e6, .top_k = 2}, 4, 50), three_way_tie);
  check_sample_frequencies(sample_tokens(device, logits, {.temperature = 1e6, .top_p = 0.3}, 4, 50), three_way_tie);
  for (const float non_finite : {NAN, INFINITY, -INFINITY})
    CHECK(sample_tokens(device, {0, non_finite, 1}, {}, 1, 1) == std::vector{kNoToken});
}

}  // namespace

TEST_CASE("sampled tokens follow the distribution defined by temperature and top-k and top-p" * use_all_cores()) {
  check_sampling_distributions(get_cpu_device(), 600, 200);
}
GPU_TEST_CASE("sampled tokens follow the distribution defined by temperature and top-k and top-p") {
  check_sampling_distributions(get_gpu_device(DType::f32), 50257, 2000);
}

TEST_CASE("sampling handles greedy settings and ties and non-finite logits") {
  check_sampling_edge_cases(get_cpu_device());
}
GPU_TEST_CASE("sampling handles greedy settings and ties and non-finite logits") {
  check_sampling_edge_cases(get_gpu_device(DType::f32));
}

TEST_CASE("the repetition penalty is applied once per distinct previous token") {
  std::vector<float> logits = {4, -4, 4, 0};
  apply_repetition_penalty(logits, std::vector{0, 1, 0, 3, 1}, 2);
  CHECK(logits == std::vector<float>{2, -8, 4, 0});
}

}  // namespace kiln::test
