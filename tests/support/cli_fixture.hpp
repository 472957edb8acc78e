// Fixture for end-to-end tests: a temporary directory with a model config (small.json) and training data (text.txt).
#pragma once

#include "base/json.hpp"
#include "base/text.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {

constexpr const char* kTrainCommand = "kiln train --device cpu --model small.json --data text.txt --batch 4 ";

struct CliFixture : TemporaryDirectory {
  CliFixture() {
    write_contents("small.json", R"({"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2})");
    std::string text;
    for (int i = 0; i < 40; ++i) text += "the kiln fires clay. ";
    write_contents("text.txt", text);
  }

  CommandResult run_train(const std::string& options) const { return run_shell(kTrainCommand + options); }

  /// Runs `command` with --json, requires exit code 0 and returns the parsed stdout.
  Json run_json(const std::string& command) const {
    const CommandResult result = run_shell(command + " --json");
    REQUIRE_MESSAGE(result.exit_code == 0, result.err);
    return Json::parse(result.out);
  }

  [[nodiscard]] std::vector<Json> read_metrics_lines(const std::string& run_directory) const {
    std::vector<Json> lines;
    for (const std::string& line : split_string(read_contents(run_directory + "/metrics.jsonl"), '\n'))
      lines.push_back(Json::parse(line));
    return lines;
  }
};

}  // namespace kiln::test
