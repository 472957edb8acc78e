#pragma once

#include <numeric>

#include "support/cli_fixture.hpp"
#include "support/model_utils.hpp"

namespace kiln::test {

/// Opens a model with 2 layers, vocab_size 96 and max_seq_len 32. Its weights are large enough that every position
/// affects the logits.
inline Model open_fixture_model() { return open_model(get_fixtures_directory() / "transformers/gpt2"); }

inline std::vector<i32> make_random_tokens(i64 token_count, const Model& model, u64 seed) {
  return make_random_batch({1, token_count}, model.config.vocab_size, seed).inputs;
}

/// Returns the log-probabilities of the token after `tokens`, from a full forward pass on the CPU with no KV cache.
inline std::vector<double> compute_next_token_log_probs(const Model& model, std::span<const i32> tokens) {
  const std::vector<float> logits =
      compute_logits(get_cpu_device(), model, {std::ssize(tokens), {tokens.begin(), tokens.end()}});
  std::vector<double> log_probs(logits.end() - model.config.vocab_size, logits.end());
  const double sum =
      std::transform_reduce(log_probs.begin(), log_probs.end(), 0.0, std::plus(), [](double x) { return std::exp(x); });
  for (double& logit : log_probs) logit -= std::log(sum);
  return log_probs;
}

/// Fixture whose `run` directory contains a byte-level model (max_seq_len 16) that has memorized text.txt.
struct TrainedModelFixture : CliFixture {
  TrainedModelFixture() {
    std::string text;
    for (int i = 0; i < 40; ++i) text += "the kiln fires clay “hot”. ";
    write_contents("text.txt", text);
    run_json("kiln train --device cpu --model small.json --data text.txt --batch 8 --steps 300 --lr 0.01 --out run");
  }

  void check_rejected(const std::string& command, const std::string& expected_message) const {
    const CommandResult result = run_shell(command);
    CHECK_MESSAGE(result.exit_code == 2, command);
    CHECK_CONTAINS(result.err, expected_message);
  }
};

}  // namespace kiln::test
