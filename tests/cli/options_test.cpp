// The option table: hints for unknown options, the generated reference, and the migration of saved options.
#include "support/resume_fixture.hpp"

namespace kiln::test {

TEST_CASE("an option of transformers or TRL gets an error that names the equivalent option") {
  const CliFixture fixture;
  fixture.write_contents("trl.json", R"({"num_train_epochs": 1})");
  const std::pair<const char*, const char*> cases[] = {
      {"train --learning-rate 1e-4", "did you mean --lr?"},
      {"train --learning_rate=1e-4", "did you mean --lr?"},
      {"train --gradient-accumulation-steps 4", "--micro-batch"},
      {"train --gradient-accumulation-steps 4", "did you mean --batch?"},
      {"train --per-device-train-batch-size 4", "did you mean --micro-batch?"},
      {"train --max-grad-norm 1", "did you mean --clip?"},
      {"train --save-steps 5", "did you mean --checkpoint-every?"},
      {"train --bf16", "--precision bf16"},
      {"train --max-length 8", "did you mean --seq?"},
      {"generate --max-length 8", "did you mean --tokens?"},
      {"generate --max-new-tokens 8", "did you mean --tokens?"},
      {"train --config trl.json", "did you mean epochs?"},
  };
  for (const auto& [arguments, expected_hint] : cases) {
    const auto result = fixture.run_shell(std::string("kiln ") + arguments);
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, expected_hint);
  }
}

TEST_CASE("an unrelated option gets no suggestion") {
  const CliFixture fixture;
  for (const char* arguments : {"train --timeout", "train --port", "train --lora", "train --logging-steps",
                                "train --validate", "train --max-new-tokens", "generate --learning-rate"}) {
    const auto result = fixture.run_shell(fmt::format("kiln {} 1", arguments));
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, "--help`");
    CHECK_MESSAGE(result.err.find("did you mean") == std::string::npos, result.err);
  }
}

TEST_CASE("the CLI reference is up to date and every equivalent option exists") {
  const std::string reference = CliFixture().run_shell("kiln help --markdown").out;
  CHECK_MESSAGE((reference == read_file("docs/cli.md")), "run `build/kiln help --markdown > docs/cli.md`");
  const size_t equivalents_offset = reference.find("## Options of transformers and TRL");
  REQUIRE(equivalents_offset != std::string::npos);
  int equivalent_count = 0;
  for (const std::string& line : split_string(reference.substr(equivalents_offset), '\n')) {
    if (!line.starts_with("| `")) continue;
    const size_t offset = line.find("`--");
    const std::string row_start = "\n| " + line.substr(offset, line.find('`', offset + 1) - offset);
    CHECK_MESSAGE(std::min(reference.find(row_start + ' '), reference.find(row_start + '`')) < equivalents_offset,
                  line);
    ++equivalent_count;
  }
  CHECK(equivalent_count > 30);
}

TEST_CASE("a run that saved the variant names of kiln 0.1.0 resumes with their current names") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 4");
  fixture.simulate_crash_after(2);
  const auto save_old_variants = [&](const char* path) {
    Json state = Json::parse(fixture.read_contents(path));
    state["options"].erase("optimizer");
    state["options"]["variant"] = {"vectorised", "flash", "cublaslt+pass", "wgmma"};
    fixture.write_contents(path, state.dump());
  };
  // Without checkpoints the run restarts from run.json, which no checksum covers.
  fixture.run_checked("rm -r run/checkpoints");
  save_old_variants("run/run.json");
  fixture.run_checked(kResumeCommand);
  fixture.check_bitwise_identical();
  CHECK(Json::parse(fixture.read_contents("run/run.json"))["options"]["variant"] ==
        Json{"simd", "flash_mma", "cublaslt_unfused", "wgmma"});
}

}  // namespace kiln::test
