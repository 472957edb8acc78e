// End-to-end tests of when a run stops and which checkpoints and weights it saves.
#include <regex>

#include "runtime/model_files.hpp"
#include "support/resume_fixture.hpp"

namespace kiln::test {

TEST_CASE("a running job locks its run directory and saves its state on SIGTERM") {
  const ResumeFixture fixture;
  const auto result = fixture.run_shell(
      kTrainCommand + std::string("--steps 1e6 --schedule constant --eval-every 0 --out run") + kWaitForFirstStep +
      kResumeCommand + "; " + kTrainCommand + "--out run --overwrite; kill $!; wait $!");
  CHECK(result.exit_code == 1);
  CHECK(std::regex_search(result.err,
                          std::regex("in use by another process[^]*in use by another process[^]*stopped by a signal")));
  const size_t step_count = fixture.read_metrics_lines("run").size();
  CHECK(fixture.list_checkpoints("run") == fmt::format("step-{}", step_count));
  CHECK(fs::exists(fixture.get_path() / "run/model/model.safetensors"));
  CHECK(fixture.run_json(fmt::format("{} --steps {}", kResumeCommand, step_count + 2))["steps"] == step_count + 2);
}

TEST_CASE("the last step is saved after a repeated signal or SIGHUP or a closed pipe") {
  const std::string long_train_command =
      kTrainCommand + std::string("--steps 1e6 --schedule constant --eval-every 9 --eval-tokens 16 --out run");
  const std::string background_command = long_train_command + kWaitForFirstStep;
  for (const std::string& command : {background_command + "kill $!; sleep 0.001; kill $!; wait $!",
                                     background_command + "kill -INT $!; kill -INT $!; wait $!",
                                     "env --default-signal " + background_command + "kill -HUP $!; wait $!",
                                     "env --default-signal " + long_train_command + " 2>&1 | head -n 1"}) {
    const ResumeFixture fixture;
    fixture.run_shell(command);
    CHECK_MESSAGE(
        fixture.list_checkpoints("run").ends_with(fmt::format("step-{}", fixture.read_metrics_lines("run").size())),
        command);
    CHECK(fs::exists(fixture.get_path() / "run/model/model.safetensors"));
  }
}

TEST_CASE("checkpoints can be time-based or disabled") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand +
                      std::string("--steps 5 --checkpoint-minutes 1e-12 --keep-checkpoints 9 --out run"));
  CHECK_CONTAINS(fixture.list_checkpoints("run"), "step-1 ");
  fixture.run_checked(kTrainCommand + std::string("--steps 5 --keep-checkpoints 0 --out run --overwrite"));
  CHECK(fixture.list_checkpoints("run").empty());
  CHECK_CONTAINS(fixture.run_shell(kResumeCommand).err, "no valid checkpoint");
}

TEST_CASE("a diverged run stops without saving invalid weights") {
  const ResumeFixture fixture;
  // Each update multiplies the weights by about -10,000.
  const std::string diverging_command =
      std::string(kTrainCommand) + "--lr 100 --weight-decay 100 --warmup 0 --schedule constant --out run ";
  const auto result = fixture.run_shell(diverging_command + "--steps 99 --checkpoint-every 1 --keep-checkpoints 1");
  CHECK(result.exit_code == 1);
  CHECK_CONTAINS(result.err, "20 consecutive optimizer steps were skipped");
  const std::vector<Json> metrics = fixture.read_metrics_lines("run");
  const size_t last_applied_step = metrics.size() - 20;  // the last step whose update was not skipped
  CHECK_FALSE(metrics[last_applied_step - 1].contains("skipped"));
  CHECK(metrics[last_applied_step]["skipped"] == true);
  CHECK(fixture.list_checkpoints("run") == fmt::format("step-{}", last_applied_step - 1));

  CHECK_CONTAINS(
      fixture.run_shell(fmt::format("{} --overwrite --steps {}", diverging_command, last_applied_step + 2)).err,
      "were not saved");
  CHECK_FALSE(fs::exists(fixture.get_path() / "run/model"));
}

TEST_CASE("a failed write reports the file and leaves the last checkpoint intact") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 6");
  fixture.simulate_crash_after(2);
  // An invalid TMPDIR stops ThreadSanitizer from mapping a temporary file that the file size limit would truncate.
  const auto result = fixture.run_shell(std::string("trap '' XFSZ; ulimit -f 40; TMPDIR=/nowhere ") + kResumeCommand +
                                        "--keep-checkpoints 1");
  CHECK(result.exit_code == 1);
  CHECK_CONTAINS(result.err, "model.safetensors: File too large");
  CHECK_CONTAINS(result.err, "the last checkpoint, run/checkpoints/step-2, is intact");
  CHECK(fixture.list_checkpoints("run") == "step-1 step-2");
  fixture.run_checked(kResumeCommand);
  fixture.check_bitwise_identical();
}

TEST_CASE("early stopping persists across a resume and retains the best checkpoint") {
  const ResumeFixture fixture;
  fixture.write_contents("other.txt", "QUIZ: WHY? 0123456789 +-*/ QUIZ: WHY?");
  const std::string command =
      std::string(kTrainCommand) +
      "--val other.txt --lr 0.01 --warmup 0 --eval-every 2 --checkpoint-every 1 --keep-checkpoints 1 --out run ";
  const auto result = fixture.run_checked(command + "--patience 2");
  CHECK_CONTAINS(result.err, "at step 2: new best");
  CHECK_CONTAINS(result.err, "no improvement for 2 evaluations; the best is");
  CHECK_CONTAINS(result.out, "Stopped early");
  const Json summary = fixture.run_json(kResumeCommand + std::string("--patience 3"));
  const i64 best_step = summary["best_step"];
  CHECK(summary["steps"] == best_step + 6);
  CHECK(fixture.list_checkpoints("run") == fmt::format("step-{} step-{}", best_step, best_step + 6));
  CHECK(open_model(fixture.get_path() / summary["best_model"].get<std::string>()).weights != nullptr);
}

TEST_CASE("only the last of consecutive best checkpoints is written on every exit path") {
  const ResumeFixture fixture;
  fixture.write_contents("other.txt", "QUIZ: WHY? 0123456789 +-*/ QUIZ: WHY?");
  const auto run_training = [&](const std::string& options) {
    return fixture.run_shell(kTrainCommand + ("--eval-every 1 --keep-checkpoints 20 --out run --overwrite " + options));
  };
  CHECK_CONTAINS(run_training("--steps 7").err, "at step 6: new best");
  CHECK(fixture.list_checkpoints("run") == "step-7");
  run_training("--steps 7 --checkpoint-every 5");
  CHECK(fixture.list_checkpoints("run") == "step-4 step-5 step-7");
  const i64 best_step = Json::parse(run_training("--steps 7 --val other.txt --lr 0.01 --json").out)["best_step"];
  CHECK(fixture.list_checkpoints("run") == fmt::format("step-{} step-7", best_step));
  CHECK_CONTAINS(run_training("--steps 99 --lr 100 --weight-decay 100 --warmup 0").err, "diverged");
  CHECK(fixture.list_checkpoints("run") == "step-1");
}

TEST_CASE("the step count follows from --tokens or --epochs or the fine-tuning default and the batch size warms up") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand + std::string("--tokens 300 --batch-warmup 6 --start-batch 1 --out batch_warmup"));
  std::vector<int> batch_sizes;
  for (const Json& line : fixture.read_metrics_lines("batch_warmup")) batch_sizes.push_back(line["batch"]);
  CHECK(batch_sizes == std::vector{1, 1, 2, 2, 3, 3, 4, 4});
  CHECK(fixture.read_metrics_lines("batch_warmup").back()["tokens"] == 320);
  // The training split has 756 of the 840 tokens, which yields 46 sequences per epoch.
  CHECK(fixture.run_json(kTrainCommand + std::string("--epochs 2"))["steps"] == 23);
  CHECK(fixture.run_json(kTrainCommand + std::string("--model batch_warmup"))["steps"] == 35);
}

TEST_CASE("with --ema the saved model has the weights used for validation") {
  const ResumeFixture fixture;
  const Json summary = fixture.run_json(kTrainCommand + std::string("--steps 9 --lr 0.01 --ema 0.9 --out run"));
  CHECK(fixture.run_json(kTrainCommand + std::string("--steps 1 --lr 0 --model run"))["val_loss"] ==
        summary["val_loss"]);
  CHECK(fixture.run_json(kTrainCommand + std::string("--steps 9 --lr 0.01"))["val_loss"] != summary["val_loss"]);
  CHECK((fixture.read_contents("run/model/model.safetensors") ==
         fixture.read_contents("run/checkpoints/step-9/model.safetensors")));
}

}  // namespace kiln::test
