// Fixture that compares the run in directory `run` with an uninterrupted run in directory `baseline`.
#pragma once

#include "support/cli_fixture.hpp"

namespace kiln::test {

constexpr const char* kResumeCommand = "kiln train --resume --out run ";
/// Shell fragment that backgrounds the preceding command and waits up to 60 s for its first line of metrics.
constexpr const char* kWaitForFirstStep =
    " & for i in $(seq 1200); do test -s run/metrics.jsonl && break; sleep 0.05; done; ";

struct ResumeFixture : CliFixture {
  ResumeFixture() {
    write_contents(
        "small.json",
        R"({"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.1})");
  }

  CommandResult run_checked(const std::string& command) const {
    CommandResult result = run_shell(command);
    REQUIRE_MESSAGE(result.exit_code == 0, result.err);
    return result;
  }

  [[nodiscard]] std::string list_checkpoints(const std::string& run_directory) const {
    return run_checked("ls -Av " + run_directory + "/checkpoints | xargs echo -n").out;
  }

  /// Recreates `run` from `baseline` in the state that a crash leaves when the last checkpoint is at `step`.
  void simulate_crash_after(int step) const {
    run_checked(
        fmt::format("rm -rf run; cp -r baseline run; rm -r run/model; for i in $(seq {} 20); do rm -rf "
                    "run/checkpoints/step-$i; done",
                    step + 1));
  }

  [[nodiscard]] std::vector<Json> read_metrics_without_timing(const std::string& run_directory) const {
    std::vector<Json> lines = read_metrics_lines(run_directory);
    for (Json& line : lines) {
      line.erase("tokens_per_s");
      line.erase("elapsed_s");
    }
    return lines;
  }

  void check_bitwise_identical() const {
    CHECK((read_contents("run/model/model.safetensors") == read_contents("baseline/model/model.safetensors")));
    CHECK(read_metrics_without_timing("run") == read_metrics_without_timing("baseline"));
  }

  void check_losses_close(double tolerance) const {
    const std::vector<Json> actual = read_metrics_lines("run");
    const std::vector<Json> expected = read_metrics_lines("baseline");
    REQUIRE(actual.size() == expected.size());
    for (size_t i = 0; i < actual.size(); ++i) {
      CHECK(std::abs(actual[i]["loss"].get<double>() - expected[i]["loss"].get<double>()) < tolerance);
    }
    CHECK(std::abs(actual.back()["val_loss"].get<double>() - expected.back()["val_loss"].get<double>()) < tolerance);
  }

  void train_baseline(const std::string& options) const {
    run_checked(kTrainCommand + ("--out baseline --lr 0.01 --checkpoint-every 1 --keep-checkpoints 20 " + options));
  }
};

}  // namespace kiln::test
