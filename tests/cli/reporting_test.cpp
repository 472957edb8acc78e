// End-to-end tests of samples, progress output, TensorBoard events and `kiln report`.
#include <regex>

#include "support/resume_fixture.hpp"
#include "train/progress_display.hpp"

namespace kiln::test {
namespace {

void check_periodic_samples(const std::string& device) {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 6 --device " + device);
  fixture.simulate_crash_after(1);
  const std::string sampling_command =
      kResumeCommand + std::string("--sample-every 3 --sample-tokens 9 --prompt \"$(printf '\\033<i>')\"");
  CHECK_CONTAINS(fixture.run_checked(sampling_command).err, "sample at step 6:\n  | \\x1b<i>");
  fixture.check_bitwise_identical();
  const std::string samples = fixture.read_contents("run/samples.jsonl");
  CHECK(split_string(samples, '\n').size() == 2);
  fixture.run_checked("rm -r run/checkpoints/step-[56]; " + std::string(kResumeCommand));
  CHECK(fixture.read_contents("run/samples.jsonl") == samples);
}

}  // namespace

TEST_CASE("periodic samples are escaped and logged once and do not affect training") { check_periodic_samples("cpu"); }
GPU_TEST_CASE("periodic samples are escaped and logged once and do not affect training") {
  check_periodic_samples("cuda");
}

TEST_CASE("progress is a bar on a terminal and plain lines on a pipe") {
  const ResumeFixture fixture;
  const std::string command = kTrainCommand + std::string("--steps 3");
  const std::string pipe_output = fixture.run_checked(command).err;
  CHECK(pipe_output.find_first_of("\r\x1b") == std::string::npos);
  CHECK(std::regex_search(pipe_output,
                          std::regex("\nstep 3/3  0 s left  epoch 1  loss [0-9.]+  [0-9.kM]+ tok/s  batch size 4  ")));
  const std::string terminal_output =
      fixture.run_checked("TERM=xterm python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' " + command + " </dev/null")
          .out;
  CHECK(std::regex_search(
      terminal_output,
      std::regex("\\[#+\\]  3/3  0 s left  epoch 1\r\nloss [^\n]* tok/s  batch size 4  [0-9.]+ [KM]iB  lr ")));
}

TEST_CASE("peak FLOPS is defined only for known GPU models") {
  CHECK(find_peak_flops("cuda:0 (NVIDIA H100 PCIe)") == 756e12);
  CHECK_FALSE(find_peak_flops("cuda:0 (NVIDIA H100 80GB HBM3 MIG 1g.10gb)"));
  CHECK_FALSE(find_peak_flops(get_cpu_device().name));
}

CONDITIONAL_TEST_CASE("the TensorBoard event reader finds each step once after a resume",
                      check_resource("KILN_TENSORBOARD_PYTHON", get_env("KILN_TENSORBOARD_PYTHON").has_value())) {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 6 --eval-every 3 --tensorboard");
  fixture.simulate_crash_after(3);
  fixture.run_checked(kResumeCommand);
  fixture.write_contents("read.py", R"(import json
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
print(json.dumps({tag: [[e.step, e.value] for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]})))");
  const Json scalars = Json::parse(fixture.run_checked("\"$KILN_TENSORBOARD_PYTHON\" read.py").out);
  Json losses;
  for (const Json& line : fixture.read_metrics_lines("run"))
    losses.push_back({line["step"], line["loss"].get<float>()});
  CHECK(scalars["loss/train"] == losses);
  CHECK(scalars["loss/validation"].size() == 2);
  CHECK(scalars.size() == 6);
}

TEST_CASE("report compares runs and escapes HTML and stays under 100 kB for 20000 steps") {
  const ResumeFixture fixture;
  fixture.run_checked(
      kTrainCommand +
      std::string("--steps 4 --sample-every 4 --sample-tokens 3 --prompt '</pre><script>' --out '<img src=x>'"));
  std::string lines;
  for (int step = 1; step <= 20000; ++step) {
    lines += fmt::format(R"({{"step":{},"loss":{},"lr":0.1,"grad_norm":null}})"
                         "\r\n",
                         step, step == 777 ? 900 : 2);
  }
  fixture.write_contents("long/metrics.jsonl", lines + R"({"step":20001,"lo)");
  CHECK(fixture.run_checked("kiln report '<img src=x>' long").out == "report.html\n");
  const std::string page = fixture.read_contents("report.html");
  CHECK(page.size() < 100'000);
  for (const char* fragment : {"&#60;img src=x&#62;", "&#60;/pre&#62;&#60;script&#62;", "<td>20,000", ">500</text>"})
    CHECK_CONTAINS(page, fragment);
  for (const char* markup : {"<img", "<script", "nan", "inf", "http:", "https:"})
    CHECK(page.find(markup) == std::string::npos);

  fixture.write_contents("long/metrics.jsonl", "{\"step\":1}\n{\"step\":2,\"loss\":\"low\"}\n");
  CHECK_CONTAINS(fixture.run_shell("kiln report long").err, "long/metrics.jsonl:2: loss is \"low\"");
}

}  // namespace kiln::test
