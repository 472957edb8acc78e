#include "train/hooks/kernel_watcher.hpp"

#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

constexpr const char* kWatchedKernelPath = "optimizer/cast.cu";

/// Watches the kernel directory `custom` and validates each edit with the shell command `check_command`.
struct KernelWatcherFixture : TemporaryDirectory {
  std::optional<KernelWatcher> watcher;

  KernelWatcherFixture(const std::string& check_command, double timeout_seconds = 60) {
    make_directories(get_path() / "custom");
    const std::string command_line = fmt::format("cd '{}' && {}", get_path().string(), check_command);
    watcher.emplace(
        cuda::KernelSources(get_path() / "custom"),
        [command_line](const auto&, const auto&) {
          return std::vector<std::string>{"/bin/sh", "-c", command_line};
        },
        timeout_seconds);
  }

  /// Writes the embedded kernel with `line` appended to `file`, then polls for up to 60 s for the watcher's result.
  KernelWatcher::ReloadResult append_and_wait(const std::string& line, const char* file = kWatchedKernelPath) {
    write_contents(fs::path("custom") / file, cuda::KernelSources().get_files().at(kWatchedKernelPath).text + line);
    for (int attempt = 0; attempt < 6000; ++attempt) {
      if (auto result = watcher->poll_result()) return *result;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    throw_runtime_error("the kernel watcher reported no result within 60 s");
  }
};

}  // namespace

TEST_CASE("an edit that fails to compile is rejected with its source line and the fixed edit is accepted") {
  KernelWatcherFixture fixture(
      fmt::format("KILN_CACHE_DIR=cache exec '{}' kernels compile cast --arch sm_80 --kernels custom",
                  get_kiln_executable().string()));
  const auto invalid_result = fixture.append_and_wait("int broken = ;\n");
  CHECK_FALSE(invalid_result.accepted_sources);
  CHECK(invalid_result.changed_files == kWatchedKernelPath);
  CHECK_CONTAINS(invalid_result.error_message, "custom/optimizer/cast.cu(");
  CHECK_CONTAINS(invalid_result.error_message, "int broken = ;");

  const auto valid_result = fixture.append_and_wait("// fine\n");
  REQUIRE(valid_result.accepted_sources);
  CHECK(valid_result.accepted_sources->get_files().at(kWatchedKernelPath).text.ends_with("// fine\n"));
  CHECK_CONTAINS(fixture.append_and_wait("", "optimizer/casts.cu").error_message, "does not override a kernel source");
}

TEST_CASE("an edit is rejected with the cause if its check fails or crashes or times out") {
  CHECK_CONTAINS(KernelWatcherFixture("echo out has relative error 2; exit 1").append_and_wait("// a\n").error_message,
                 "out has relative error 2");
  CHECK_CONTAINS(KernelWatcherFixture("kill -ABRT $$").append_and_wait("// a\n").error_message, "crashed");
  CHECK_CONTAINS(KernelWatcherFixture("exec sleep 1000", 0.2).append_and_wait("// a\n").error_message,
                 "timed out after 0.2 s");
}

TEST_CASE("a passing check does not accept an edit saved while the check was running") {
  KernelWatcherFixture fixture(
      "grep -q bad custom/optimizer/cast.cu && exit 1; echo '// bad' >> custom/optimizer/cast.cu");
  CHECK_FALSE(fixture.append_and_wait("// good\n").accepted_sources);
}

GPU_TEST_CASE("four invalid edits and one valid edit leave the weights identical to a run without edits") {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("script", R"sh(
    set -e
    kiln kernels export custom
    file=custom/norm/norm_forward.cu
    cp $file original
    train="kiln train --device cuda --schedule constant --warmup 0 --eval-every 0 --batch 256"
    $train --steps 1e9 --kernels custom --watch --watch-limit 4 --out watched --json >summary 2>log &
    wait_for_log() { for i in $(seq 600); do test $(grep -c "$1" log) -ge $2 && return; sleep 0.05; done; kill $!; exit 1; }
    edit() { sed "s/^  const DropoutMask mask/  $1\n&/" original >saved && mv saved $file; }
    wait_for_log 'step .*loss' 1
    edit 'not C++;'; wait_for_log rejected 1
    sed 's/+ bias\[i\]/- bias[i]/' original >$file; wait_for_log rejected 2
    edit 'args.stats[1L << 40] = 1;'; wait_for_log rejected 3
    edit 'while (*(volatile float*)args.weight != 12345) {}'; wait_for_log rejected 4
    edit '\/\/ harmless'; wait_for_log 'step time changed from' 1
    kill $!; wait $! || true
    $train --steps $(sed -n 's/.*"steps": *\([0-9]*\).*/\1/p' summary) --out baseline
    cmp watched/model/model.safetensors baseline/model/model.safetensors
  )sh");
  const auto result = temp_dir.run_shell("bash script");
  const std::string log = temp_dir.read_contents("log");
  CHECK_MESSAGE(result.exit_code == 0, result.out, result.err, log);
  for (const char* expected_message : {"does not compile", "out has relative error", "illegal memory access",
                                       "timed out after 4 s", "is active from step"})
    CHECK_CONTAINS(log, expected_message);
}

}  // namespace kiln::test
