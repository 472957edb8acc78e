// End-to-end tests of distributed training, with one process per rank.
#include <regex>

#include "support/resume_fixture.hpp"

namespace kiln::test {
namespace {

/// Substitute for torchrun: `launch N COMMAND` starts N ranks, replaces @ in COMMAND with the rank, and returns the
/// exit code of rank 0.
constexpr const char* kLauncherScript = R"sh(
  size=$1; shift
  export WORLD_SIZE=$size LOCAL_WORLD_SIZE=$size MASTER_PORT=$$ OMP_NUM_THREADS=1
  for rank in $(seq $((size - 1)) -1 0); do
    RANK=$rank LOCAL_RANK=$rank "${@//@/$rank}" &
    echo $! >pid.$rank
  done
  wait $!; status=$?; wait; exit $status
)sh";

struct DistributedFixture : ResumeFixture {
  std::string train_command;

  explicit DistributedFixture(const std::string& device = "cpu")
      : train_command(fmt::format(
            "kiln train --device {} --model small.json --data text.txt --lr 0.003 --bucket-mib 0.02 ", device)) {
    write_contents("launch", kLauncherScript);
    write_contents("small.json", R"({"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2,
                            "resid_pdrop": 0.1, "attn_pdrop": 0.1, "embd_pdrop": 0.1})");
  }

  void train_distributed_baseline(const std::string& options) const {
    run_checked(train_command + "--out baseline --overwrite --keep-checkpoints 20 " + options);
  }

  CommandResult train_compared_run(const std::string& options, const std::string& launcher = "") const {
    return run_checked(launcher + train_command + "--out run --overwrite " + options);
  }

  void check_losses_and_grad_norms_close(double tolerance) const {
    check_losses_close(tolerance);
    const std::vector<Json> expected = read_metrics_lines("baseline");
    for (const Json& line : read_metrics_lines("run")) {
      const double ratio =
          line["grad_norm"].get<double>() / expected[line["step"].get<int>() - 1]["grad_norm"].get<double>();
      CHECK(std::abs(ratio - 1) < 10 * tolerance);
    }
  }

  /// Starts 3 ranks and sends `signal` to `rank` after the first checkpoint. The result has the job's exit code, and
  /// its stdout lists the pids of any surviving ranks.
  [[nodiscard]] CommandResult signal_rank(int rank, const std::string& signal) const {
    write_contents("script",
                   train_command + fmt::format(R"sh(--gpus 3 --batch 4 --steps 1e6 --schedule constant --warmup 0 \
        --eval-every 0 --checkpoint-every 5 --rank-timeout 3 --out run --overwrite >summary &
      for i in $(seq 1200); do ls run/checkpoints 2>&1 | grep -q ^step && break; sleep 0.05; done
      ranks=($(cat /proc/$!/task/$!/children))
      kill -{} ${{ranks[{}]}}
      wait $!; status=$?
      for pid in ${{ranks[@]}}; do test -e /proc/$pid && echo $pid; done
      exit $status)sh",
                                               signal, rank));
    return run_shell("rm -rf run; bash script");
  }
};

void check_matches_single_rank(const std::string& device, double tolerance) {
  const DistributedFixture fixture(device);
  const std::string options = "--precision fp32 --batch 8 --steps 50 --eval-every 25 ";
  fixture.train_distributed_baseline(options);
  for (const int world_size : {2, 4}) {
    CHECK_CONTAINS(fixture.train_compared_run(options + fmt::format("--gpus {}", world_size)).err,
                   fmt::format("identical on all {} ranks", world_size));
    fixture.check_losses_and_grad_norms_close(tolerance);
  }
}

void check_resume_across_world_sizes(const std::string& device) {
  const DistributedFixture fixture(device);
  for (const int save_world_size : {1, 2}) {
    fixture.train_distributed_baseline(
        fmt::format("--precision fp32 --batch 6 --steps 12 --checkpoint-every 6 --ema 0.8 --gpus {}", save_world_size));
    for (const int resume_world_size : {1, 2, 3}) {
      fixture.simulate_crash_after(6);
      fixture.run_checked(kResumeCommand + fmt::format("--gpus {} --device {}", resume_world_size, device));
      resume_world_size == save_world_size ? fixture.check_bitwise_identical()
                                           : fixture.check_losses_and_grad_norms_close(1e-4);
    }
  }
}

void check_rank_failure(const std::string& device, int rank, const std::string& signal,
                        const std::string& error_pattern) {
  const DistributedFixture fixture(device);
  const auto result = fixture.signal_rank(rank, signal);
  CHECK(result.exit_code == 1);
  CHECK_MESSAGE(std::regex_search(result.err, std::regex(error_pattern)), result.err);
  CHECK(result.out.empty());
  const size_t step_count = split_string(fixture.read_contents("run/metrics.jsonl"), '\n').size() + 2;
  const std::string log =
      fixture.run_checked(kResumeCommand + fmt::format("--gpus 2 --steps {} --device {}", step_count, device)).err;
  CHECK(std::regex_search(log, std::regex("resuming after step [1-9]")));
  CHECK(fixture.read_metrics_lines("run").size() == step_count);
}

}  // namespace

TEST_CASE("losses and gradient norms on 2 and 4 ranks match a single rank with dropout") {
  check_matches_single_rank("cpu", 1e-4);
}
GPU_TEST_CASE("losses and gradient norms on 2 and 4 NCCL ranks match a single rank") {
  check_matches_single_rank("cuda:0", 1e-4);
}

TEST_CASE(
    "multiple ranks match a single rank with uneven shards and micro-batches and batch warmup and an untied LM head" *
    use_default_port()) {
  const DistributedFixture fixture;
  fixture.write_contents("small.json",
                         R"({"vocab_size": 259, "n_positions": 16, "n_embd": 30, "n_layer": 1, "n_head": 2,
                              "resid_pdrop": 0.1, "tie_word_embeddings": false})");
  const std::string options =
      "--tokenizer bytes --batch 11 --seq 9 --steps 8 --batch-warmup 4 --start-batch 1 --ema 0.5 --sample-every 4 ";
  fixture.train_distributed_baseline(options);
  CHECK(fixture.train_compared_run(options + "--micro-batch 1", "bash launch 3 ").out.starts_with("Trained 8 steps"));
  fixture.check_losses_and_grad_norms_close(1e-4);
  CHECK(fixture.read_contents("run/samples.jsonl") == fixture.read_contents("baseline/samples.jsonl"));
  fixture.train_compared_run(options + "--gpus 2 --micro-batch 4 --exchange bf16");
  fixture.check_losses_and_grad_norms_close(5e-3);
}

TEST_CASE("multiple ranks match a single rank with Muon and architecture options") {
  const DistributedFixture fixture;
  fixture.write_contents("small.json",
                         R"({"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2,
                              "rms_norm": true, "use_bias": false, "gated_mlp": true, "rope_theta": 10000})");
  const std::string options = "--optimizer muon --batch 6 --steps 6 ";
  fixture.train_distributed_baseline(options);
  fixture.train_compared_run(options + "--gpus 3");
  fixture.check_losses_and_grad_norms_close(1e-4);
  CHECK_CONTAINS(fixture.train_compared_run(options + "--gpus 2 --exchange 1bit").err, "identical on all 2 ranks");
}

TEST_CASE("in FP8 all ranks use the same scales and retry the same steps") {
  const DistributedFixture fixture;
  const std::string options = "--precision fp8 --batch 4 --steps 6 ";
  fixture.train_distributed_baseline(options);
  fixture.train_compared_run(options + "--gpus 2");
  fixture.check_losses_and_grad_norms_close(5e-3);
  CHECK(fixture.read_metrics_lines("run").front()["fp8_repeats"] ==
        fixture.read_metrics_lines("baseline").front().at("fp8_repeats"));
  CHECK_CONTAINS(fixture.train_compared_run(options + "--gpus 2 --exchange 1bit").err, "identical on all 2 ranks");
}

TEST_CASE("a checkpoint resumes on any number of ranks" * use_all_cores()) { check_resume_across_world_sizes("cpu"); }
GPU_TEST_CASE("a checkpoint resumes on any number of NCCL ranks") { check_resume_across_world_sizes("cuda:0"); }

TEST_CASE("one-bit gradient compression on 3 ranks converges and resumes exactly with its error feedback") {
  const DistributedFixture fixture;
  fixture.train_distributed_baseline("--batch 6 --seq 15 --steps 20 --checkpoint-every 10 --gpus 3 --exchange 1bit");
  CHECK(fixture.read_metrics_lines("baseline").back()["loss"] <
        fixture.read_metrics_lines("baseline").front()["loss"].get<double>() - 1);
  fixture.simulate_crash_after(10);
  fixture.run_checked(kResumeCommand + std::string("--gpus 3"));
  fixture.check_bitwise_identical();
  fixture.simulate_crash_after(10);
  CHECK_CONTAINS(fixture.run_checked(kResumeCommand + std::string("--gpus 2")).err, "is initialized to zero");
  fixture.check_losses_close(0.1);
}

TEST_CASE("SIGKILL to rank 2 fails the job and the run resumes") {
  check_rank_failure("cpu", 2, "KILL", "rank 2 .* has disconnected");
}
TEST_CASE("SIGKILL to rank 0 fails the job and the run resumes") {
  check_rank_failure("cpu", 0, "KILL", "rank 0 was terminated by a signal");
}
TEST_CASE("a heartbeat timeout of rank 1 fails the job and the run resumes") {
  check_rank_failure("cpu", 1, "STOP", "rank 1 .* sent no heartbeat");
}
TEST_CASE("a heartbeat timeout of rank 0 fails the job and the run resumes") {
  check_rank_failure("cpu", 0, "STOP", "rank 0 .*sent no heartbeat");
}
TEST_CASE("SIGTERM to one rank saves a checkpoint and stops all ranks") {
  check_rank_failure("cpu", 1, "TERM", "continue with --resume");
}
GPU_TEST_CASE("SIGKILL to an NCCL rank fails the job and the run resumes") {
  check_rank_failure("cuda:0", 2, "KILL", "rank 2 .* has disconnected");
}

TEST_CASE("ranks with mismatched settings fail at startup and report the difference" * use_default_port()) {
  const DistributedFixture fixture;
  fixture.write_contents("0.txt", fixture.read_contents("text.txt"));
  fixture.write_contents("1.txt", fixture.read_contents("text.txt") + "!");
  fixture.run_checked(fixture.train_command + "--steps 1 --out m0 && " + fixture.train_command + "--steps 2 --out m1");
  const std::pair<const char*, const char*> cases[] = {
      {"--model small.json --data text.txt --seed @", "differ in --seed: rank 1 has 1, and rank 0 has 0"},
      {"--model small.json --data @.txt", "differ in the training data"},
      {"--model m@/model --data text.txt", "differ in the weights"},
      {"--model small.json --data text.txt --val m@/run.json 0@.txt", "00.txt"}};
  for (const auto& [options, message] : cases) {
    const auto result =
        fixture.run_shell(fmt::format("bash launch 2 kiln train --device cpu --steps 1 --out run {}", options));
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, message);
    CHECK(split_string(result.err.substr(result.err.find("kiln: ")), '\n').size() == 1);
    CHECK_FALSE(fs::exists(fixture.get_path() / "run"));
  }
}

TEST_CASE("a rendezvous timeout and options that conflict with the rank launcher are reported" * use_default_port()) {
  const DistributedFixture fixture;
  const std::string rank_zero_command =
      "RANK=0 LOCAL_RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_PORT=$$ " + fixture.train_command;
  CHECK_CONTAINS(fixture.run_shell(rank_zero_command + "--rank-timeout 1").err, "rank 1 did not connect");
  CHECK_CONTAINS(fixture.run_shell(rank_zero_command + "--gpus 2").err, "a launcher has already started 2");
  CHECK_CONTAINS(fixture.run_shell(fixture.train_command + "--meet localhost").err, "--meet requires multiple ranks");
}

GPU_TEST_CASE("ranks reject mismatched kernels and hot-reload an edit at the same step") {
  const DistributedFixture fixture("cuda:0");
  fixture.write_contents(
      "script", "train='" + fixture.train_command + R"sh( --batch 4 --schedule constant --warmup 0 --eval-every 0'
    set -e
    kiln kernels export k0 && cp -r k0 k1 && echo '// other' >>k1/optimizer/adamw.cu
    bash launch 2 $train --kernels k@ 2>&1 | grep 'differ in the kernel optimizer/adamw.cu'
    $train --steps 1e9 --gpus 2 --exchange 1bit --kernels k0 --watch --out run 2>log &
    wait_for_log() { for i in $(seq 1200); do grep -q "$1" log && return; sleep 0.05; done; kill $!; exit 1; }
    wait_for_log 'step .*loss'
    # The edit is within the check tolerance. A rank that applied it one step late would have different weights.
    sed -i 's/exp_avg_sq\[i\], gradients\[i\])/exp_avg_sq[i], gradients[i] * 1.000001F)/' k0/optimizer/adamw.cu
    wait_for_log 'step time changed from'
    kill $!; wait $! || true
    grep 'identical on all 2 ranks' log
  )sh");
  const auto result = fixture.run_shell("bash script || { cat log; exit 1; }");
  CHECK_MESSAGE(result.exit_code == 0, result.out, result.err);
}

}  // namespace kiln::test
