#include "bench/generate_benchmark.hpp"

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/statistics.hpp"
#include "bench/train_benchmark.hpp"

namespace kiln {

GenerationBenchmarkResult benchmark_generation(const Device& device, const Model& model,
                                               const GeneratorSettings& settings, i64 prompt_length,
                                               double duration_seconds) {
  if (prompt_length > model.config.max_seq_len) {
    throw_invalid_input("--prompt-tokens is {}, but the model's n_positions allows at most {}", prompt_length,
                        model.config.max_seq_len);
  }
  std::vector<std::vector<i32>> prompts;
  for (i64 sequence_index = 0; sequence_index < settings.batch_size; ++sequence_index) {
    prompts.push_back(
        make_random_batch({1, prompt_length}, model.config.vocab_size, random_bits(0, sequence_index)).inputs);
  }
  Generator generator(device, model, nullptr, std::move(prompts), settings);
  GenerationBenchmarkResult benchmark{.planned_memory_bytes = generator.get_decoder().get_planned_memory_bytes()};
  generator.run([&](const TextDelta&) {
    if (benchmark.first_token_seconds == 0) benchmark.first_token_seconds = get_process_uptime_seconds();
  });

  std::vector<double> run_durations;
  std::vector<double> prefill_durations;
  for (double total_seconds = 0; run_durations.empty() || total_seconds < duration_seconds;) {
    const Stopwatch stopwatch;
    generator.run([&](const TextDelta&) {
      if (prefill_durations.size() == run_durations.size())
        prefill_durations.push_back(stopwatch.get_elapsed_seconds());
    });
    total_seconds += run_durations.emplace_back(stopwatch.get_elapsed_seconds());
  }
  benchmark.timed_run_count = std::ssize(run_durations);
  benchmark.tokens_per_second =
      static_cast<double>(settings.batch_size * settings.decoding.stop_criteria.max_new_tokens) /
      compute_median(run_durations);
  benchmark.prefill_ms = 1e3 * compute_median(prefill_durations);
  return benchmark;
}

}  // namespace kiln
