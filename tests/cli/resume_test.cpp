// End-to-end tests of `kiln train --resume`.
#include "support/resume_fixture.hpp"

namespace kiln::test {
namespace {

void check_exact_resume(const std::string& device) {
  const ResumeFixture fixture;
  for (const int shard : {0, 1}) {
    std::vector<i32> tokens(3 * 4 * 16 + 1);
    for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<i32>(random_bits(shard, i) % 256);
    fixture.write_contents(fmt::format("shards/{}.bin", shard), make_shard(tokens));
  }
  fixture.run_checked(
      "kiln train --model small.json --data shards --val text.txt --batch 4 --steps 8 --eval-every 3 "
      "--checkpoint-every 1 --keep-checkpoints 20 --out baseline --device " +
      device);
  for (const int step : {2, 3, 6}) {
    fixture.simulate_crash_after(step);
    CHECK_CONTAINS(fixture.run_checked(kResumeCommand).err, fmt::format("resuming after step {}", step));
    fixture.check_bitwise_identical();
  }
}

}  // namespace

TEST_CASE("resuming after step 2 or 3 or 6 is bitwise identical to an uninterrupted run" * use_all_cores()) {
  check_exact_resume("cpu");
}
GPU_TEST_CASE("resuming after step 2 or 3 or 6 is bitwise identical to an uninterrupted run") {
  check_exact_resume("cuda");
}
TEST_CASE("resuming in emulated FP8 is bitwise identical to an uninterrupted run" * use_all_cores()) {
  check_exact_resume("cpu --precision fp8");
}
GPU_TEST_CASE("resuming in FP8 is bitwise identical to an uninterrupted run") {
  check_exact_resume("cuda --precision fp8");
}

TEST_CASE("a run killed at random times and resumed is bitwise identical to an uninterrupted run") {
  const fs::path script_path = get_fixtures_directory() / "../../tools/benchmarks/kill_trial.py";
  CHECK_CONTAINS(ResumeFixture()
                     .run_checked(fmt::format("python3 '{}' --kiln '{}' --kills 12", script_path.string(),
                                              get_kiln_executable().string()))
                     .out,
                 "bitwise identical to the uninterrupted run");
}

TEST_CASE("resuming with another micro-batch size succeeds and warns about rounding differences") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 8 --ema 0.7");
  fixture.simulate_crash_after(4);
  CHECK_CONTAINS(fixture.run_checked(kResumeCommand + std::string("--micro-batch 3")).err,
                 "floating-point rounding will differ");
  fixture.check_losses_close(1e-4);
}

GPU_TEST_CASE("a run resumes from the CPU to bf16 on the GPU and back") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 8 --ema 0.7");
  fixture.simulate_crash_after(3);
  fixture.run_checked(kResumeCommand + std::string("--device cuda --precision bf16"));
  fixture.check_losses_close(3e-2);
  fixture.run_checked("rm -r run/checkpoints/step-[678]");
  fixture.run_checked(kResumeCommand + std::string("--device cpu"));
  fixture.check_losses_close(3e-2);
}

TEST_CASE("a corrupted checkpoint is skipped and renamed") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 11");
  for (const std::string corruption_command : {"truncate -s 999 optimizer.safetensors", "rm checksums.json",
                                               R"(sed -i 's/"stalls": 0/"stalls": 1/' state.json)",
                                               "printf kiln | dd of=model.safetensors bs=1 seek=9999 conv=notrunc"}) {
    fixture.simulate_crash_after(10);
    fixture.run_checked("truncate -s -9 run/metrics.jsonl; cd run/checkpoints/step-10; " + corruption_command);
    const std::string log_text = fixture.run_checked(kResumeCommand + std::string("--keep-checkpoints 3")).err;
    CHECK_CONTAINS(log_text, "warning: skipping the corrupt checkpoint run/checkpoints/step-10");
    CHECK_CONTAINS(log_text, "resuming after step 9");
    CHECK(fixture.list_checkpoints("run") == "step-9 step-10 step-10.damaged step-11");
    fixture.check_bitwise_identical();
  }
}

TEST_CASE("an incompatible resume is rejected and leaves the run unchanged") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 6");
  fixture.simulate_crash_after(3);
  fixture.write_contents("wider.json",
                         R"({"vocab_size": 256, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2})");
  fixture.write_contents("edited.txt", fixture.read_contents("text.txt").replace(100, 1, "X"));
  const auto check_rejected = [&](const std::string& options, const char* expected_message) {
    const auto result = fixture.run_shell(kResumeCommand + options);
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, expected_message);
    CHECK(fixture.read_metrics_lines("run").size() == 6);
  };
  check_rejected("--lr 1e-5", "--lr is 1e-05, but the run has 0.01");
  check_rejected("--batch 2 --seed 2", "--seed is 2, but the run has 1");
  check_rejected("--ema 0.9", "--ema is 0.9");
  check_rejected("--steps 9", "--steps is 9, but the run has 6");
  check_rejected("--steps 2", "has already completed 3 steps");
  check_rejected("--model wider.json", "the model config of --model wider.json differs from the run's");
  check_rejected("--model baseline", "--model is baseline, but the run started from small.json");
  fixture.run_checked("touch -d tomorrow edited.txt");
  check_rejected("--data edited.txt", "(--data edited.txt) has changed (newer than the run: edited.txt)");
  check_rejected("--eval-tokens 9", "the validation data has changed");
  fixture.run_checked(R"(sed -i 's/"format": 1/"format": 2/' run/checkpoints/step-3/checksums.json)");
  check_rejected("", "format version 2");
  fixture.run_checked("rm run/checkpoints/*/checksums.json");
  check_rejected("", "no valid checkpoint");
}

TEST_CASE("resume accepts the original command or moved data or another working directory") {
  const ResumeFixture fixture;
  fixture.train_baseline("--tokens 380");
  for (const std::string& command : {kTrainCommand + std::string("--lr 1e-2 --tokens 380 --out run --resume"),
                                     std::string("rm small.json; cd run; kiln train --resume --out ."),
                                     "mv text.txt moved.txt; " + std::string(kResumeCommand) + "--data moved.txt"}) {
    fixture.simulate_crash_after(3);
    fixture.run_checked(command);
    fixture.check_bitwise_identical();
  }
  fixture.run_checked(kResumeCommand);  // no steps remain
  fixture.check_bitwise_identical();
}

TEST_CASE("plan --resume validates like train --resume and does not modify the run directory") {
  const ResumeFixture fixture;
  fixture.train_baseline("--epochs 0.5");
  const Json ops = fixture.run_json("kiln plan --device cpu --model small.json --batch 4")["ops"];
  fixture.simulate_crash_after(3);
  fixture.run_checked("rm small.json run/.lock");
  const std::string list_command = "find run -printf '%p %s %T@\\n'";
  const std::string initial_listing = fixture.run_checked(list_command).out;
  const std::string plan_command = "kiln plan --resume --out run ";
  CHECK(fixture.run_json(plan_command)["ops"] == ops);
  CHECK(fixture.run_json(plan_command + "--epochs 0.5")["ops"] == ops);
  CHECK(fixture.run_checked(list_command).out == initial_listing);
  CHECK(fixture.run_json("flock run/.lock " + plan_command)["ops"] == ops);
  for (const char* changed_option : {"--lr 1e-5", "--steps 2", "--model tiny", "--out absent"}) {
    const auto plan_result = fixture.run_shell(plan_command + changed_option);
    CHECK(plan_result.exit_code == 2);
    CHECK(plan_result.err == fixture.run_shell(kResumeCommand + std::string(changed_option)).err);
  }
}

TEST_CASE("a run can be extended while its learning rate has not decayed") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand +
                      std::string("--schedule constant --warmup 2 --eval-every 4 --steps 8 --out baseline"));
  fixture.run_checked(kTrainCommand + std::string("--schedule constant --warmup 2 --eval-every 4 --steps 4"));
  fixture.run_checked("kiln train --resume --steps 8 && mv runs/1 run");
  fixture.check_bitwise_identical();
}

TEST_CASE("a run saved in format version 1 resumes and its model loads") {
  const ResumeFixture fixture;
  fixture.run_checked(
      fmt::format("cp -r '{}'/* . && mv whole baseline", (get_fixtures_directory() / "format_1").string()));
  const Json summary =
      fixture.run_json("kiln train --device cpu --model baseline --data clay.txt --batch 4 --steps 1 --lr 0");
  CHECK(std::abs(summary["val_loss"].get<double>() -
                 fixture.read_metrics_lines("baseline").back()["val_loss"].get<double>()) < 1e-4);
  fixture.simulate_crash_after(3);
  CHECK_CONTAINS(fixture.run_checked(kResumeCommand).err, "resuming after step 3");
  fixture.check_losses_close(1e-4);
}

TEST_CASE("a token shard and a checkpoint written by kiln 0.1.0 load and the run resumes") {
  const ResumeFixture fixture;
  fs::copy(get_fixtures_directory() / "release_0_1_0", fixture.get_path(), fs::copy_options::recursive);
  const std::string text = read_file(get_fixtures_directory() / "format_1/clay.txt");
  CHECK(fixture.run_checked("kiln tokenize --decode tokens.bin --tokenizer bytes").out == text);

  // The run trains on tokens.bin with Muon and --ema, and has the metrics of 6 steps and the checkpoint of step 3.
  const Json summary = fixture.run_json(
      "kiln train --device cpu --model baseline/checkpoints/step-3 --data tokens.bin --batch 4 --steps 1 --lr 0");
  CHECK(std::abs(summary["val_loss"].get<double>() -
                 fixture.read_metrics_lines("baseline").at(2)["val_loss"].get<double>()) < 1e-4);
  fixture.run_checked("cp -r baseline run");
  CHECK_CONTAINS(fixture.run_checked(kResumeCommand).err, "resuming after step 3");
  fixture.check_losses_close(1e-4);
}

}  // namespace kiln::test
