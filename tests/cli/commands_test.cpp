// End-to-end tests of the `kiln` executable.
#include "support/cli_fixture.hpp"

namespace kiln::test {
namespace {

void check_train_and_generate(const std::string& device) {
  const CliFixture fixture;
  const Json summary =
      fixture.run_json(kTrainCommand + ("--steps 200 --lr 0.01 --eval-every 150 --out run --device " + device));
  CHECK(summary["val_loss"] < 0.3);

  const std::vector<Json> metrics = fixture.read_metrics_lines("run");
  REQUIRE(metrics.size() == 200);
  CHECK(metrics[0]["loss"].get<double>() == doctest::Approx(std::log(256)).epsilon(0.02));
  for (size_t i = 0; i < metrics.size(); ++i) {
    CHECK(metrics[i]["step"] == i + 1);
    CHECK(metrics[i]["tokens"] == 64 * (i + 1));
    CHECK(metrics[i].contains("val_loss") == (i == 149 || i == 199));
    for (const char* key : {"loss", "lr", "grad_norm", "tokens_per_s", "elapsed_s"}) CHECK(metrics[i][key] > 0);
  }
  const Json sample = fixture.run_json(
      "kiln generate --model run/model --prompt 'the kiln' --tokens 30 --temperature 0 --device " + device);
  CHECK(sample["text"] == " fires clay. the kiln fires cl");
  CHECK(sample["token_ids"].size() == 30);
}

}  // namespace

TEST_CASE("train memorizes a text and generate continues it beyond max_seq_len") { check_train_and_generate("cpu"); }
GPU_TEST_CASE("train memorizes a text and generate continues it beyond max_seq_len") {
  check_train_and_generate("cuda");
}

TEST_CASE("train without --data uses the built-in corpus and prints a sample") {
  const CliFixture fixture;
  const auto result =
      fixture.run_shell("kiln train --steps 3 --eval-tokens 100 && kiln train --steps 1 --eval-tokens 100");
  CHECK(result.exit_code == 0);
  CHECK_CONTAINS(result.out, "\nSample:");
  CHECK(fixture.read_metrics_lines("runs/1").size() == 3);
  CHECK(fixture.read_metrics_lines("runs/2").size() == 1);
}

TEST_CASE("train replaces an existing run only with --overwrite and valid options") {
  const CliFixture fixture;
  REQUIRE(fixture.run_train("--steps 2 --out run").exit_code == 0);
  const std::string weights = fixture.read_contents("run/model/model.safetensors");
  CHECK(fixture.run_train("--steps 3 --out run").exit_code == 2);
  CHECK(fixture.run_train("--steps 3 --out run --overwrite --seq 17").exit_code == 2);
  CHECK(fixture.read_metrics_lines("run").size() == 2);
  CHECK(fixture.run_train("--steps 3 --out run --overwrite --model run/model").exit_code == 0);
  CHECK(fixture.read_metrics_lines("run").size() == 3);
  CHECK((fixture.read_contents("run/model/model.safetensors") != weights));
}

TEST_CASE("train accepts a shard with a single sequence and logs each new epoch") {
  const CliFixture fixture;
  for (const int token_count : {0, 16}) {
    fixture.write_contents("short.bin", make_shard(std::vector<i32>(token_count, 3)));
    const auto result = fixture.run_shell("kiln train --device cpu --model small.json --data short.bin --out run");
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, fmt::format("has {} tokens, but sequence length 16 requires at least 17", token_count));
    CHECK_FALSE(fs::exists(fixture.get_path() / "run"));
  }
  fixture.write_contents("one.bin", make_shard(std::vector<i32>(17, 3)));
  const auto result =
      fixture.run_shell("kiln train --device cpu --model small.json --data one.bin --batch 1 --steps 3");
  CHECK(result.exit_code == 0);
  CHECK_CONTAINS(result.err, "epoch 3");
}

TEST_CASE("command-line options override those in a --config file") {
  const CliFixture fixture;
  fixture.write_contents(
      "run.json",
      R"({"steps": 5, "lr": 0.25, "min_lr": 0.25, "data": ["nowhere.txt"], "out": "there", "overwrite": true})");
  REQUIRE(fixture.run_train("--config run.json --steps 2").exit_code == 0);
  CHECK(fixture.read_metrics_lines("there").size() == 2);
  CHECK(fixture.read_metrics_lines("there")[1]["lr"] == 0.25);
}

TEST_CASE("overriding --optimizer or --schedule discards the dependent options from --config") {
  const CliFixture fixture;
  fixture.write_contents("run.json",
                         R"({"optimizer": "muon", "muon-lr": 0.1, "schedule": "wsd", "decay-steps": 2, "epochs": 9})");
  CHECK(fixture.run_json(kTrainCommand +
                         std::string("--config run.json --optimizer adamw --schedule linear --steps 2"))["steps"] == 2);
}

TEST_CASE("plan and train reject the same invalid options") {
  const CliFixture fixture;
  for (const std::string options :
       {"--muon-lr 0.1", "--min-lr 10", "--steps 5 --tokens 9", "--decay-steps 2", "--start-batch 2",
        "--lr 0 --optimizer muon", "--patience 2 --eval-every 0", "--resume --overwrite", "--resume"}) {
    const auto result = fixture.run_shell("kiln plan " + options);
    CHECK_MESSAGE(result.exit_code == 2, options);
    CHECK(result.err == fixture.run_shell("kiln train " + options).err);
  }
}

TEST_CASE("eval and generate enforce --memory-limit") {
  const CliFixture fixture;
  REQUIRE(fixture.run_train("--steps 1 --out run").exit_code == 0);
  for (const std::string command : {"kiln eval --data text.txt", "kiln generate"}) {
    const auto result = fixture.run_shell(command + " --model run --device cpu --memory-limit 1e-5");
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, "but only 10.49 KiB of cpu");
  }
}

TEST_CASE("high-temperature sampling never returns a padding token and produces valid JSON") {
  const CliFixture fixture;
  fixture.write_contents("small.json",
                         R"({"vocab_size": 130, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2})");
  REQUIRE(fixture.run_train("--tokenizer bytes --steps 1 --out run").exit_code == 0);
  std::vector<i32> tokens;
  for (int seed = 0; seed < 5; ++seed) {
    for (const i32 token :
         fixture
             .run_json(
                 fmt::format("kiln generate --model run --temperature 100 --device cpu --seed {}", seed))["token_ids"]
             .get<std::vector<i32>>()) {
      tokens.push_back(token);
    }
  }
  REQUIRE(tokens.size() > 100);
  CHECK(*std::max_element(tokens.begin(), tokens.end()) == 129);
}

TEST_CASE("invalid input exits with code 2 and a one-line error and creates no run directory") {
  const CliFixture fixture;
  fixture.write_contents("typo.json", R"({"stpes": 5})");
  const std::pair<const char*, const char*> cases[] = {
      {"trian", "did you mean train?"},
      {"train --step 5", "did you mean --steps?"},
      {"train --batch-size 5", "did you mean --batch?"},
      {"train --learning-rate 1", "see `kiln train --help`"},
      {"kernels export --force", "see `kiln kernels export --help`"},
      {"generate --prompt Once upon", "does not accept the argument \"upon\"; put each value after its option"},
      {"generate --model .", ". holds no config.json"},
      {"kernels run absent.cu", "absent.cu does not exist"},
      {"train --steps 0", "--steps is \"0\"; expected an integer from 1"},
      {"train --steps 5 --epochs 1", "use one of them"},
      {"train --start-batch 2", "set its step count with --batch-warmup"},
      {"train --batch-warmup 9 --start-batch 17", "--start-batch is 17, but must not exceed --batch 16"},
      {"train --decay-steps 2", "needs --schedule wsd"},
      {"train --patience 2 --eval-every 0", "--patience needs periodic validation"},
      {"train --resume", "found no run"},
      {"train --resume --out typo", "typo contains no run to resume"},
      {"train --resume --out ''", "--out is empty"},
      {"train --out= --overwrite", "--out is empty"},
      {"train --out --resume", "--out requires a value, but --resume is an option"},
      {"train --out --steps=2", "--out requires a value"},
      {"tokenize text.txt --tokenizer bytes --out runs/", "--out runs/ is a directory"},
      {"report nowhere --out runs/", "--out runs/ is a directory"},
      {"train --config ''", "--config is empty"},
      {"train --data ''", "--data is empty"},
      {"train --resume --overwrite", "use one of them"},
      {"report", "requires a run directory"},
      {"report nowhere", "nowhere holds no metrics.jsonl"},
      {"train --lr fast", "--lr is \"fast\""},
      {"train --lr nan", "--lr is \"nan\""},
      {"train --lr", "--lr"},
      {"plan --arch sm_90 --variant flsh_mma", "did you mean flash_mma?"},
      {"help trian", "did you mean train?"},
      {"convert gpt2 out.gguf", "cannot write a standalone .gguf file"},
      {"train --schedule cosin", "did you mean cosine?"},
      {"train --model gpt2-125m", "did you mean gpt2-124m?"},
      {"train --model text.txt", "text.txt: not valid JSON"},
      {"train --seq 65", "--seq is 65, but the model's n_positions allows at most 64"},
      {"train --batch 1e11", "--batch is 100000000000"},
      {"train --data absent.txt", "absent.txt matches no file"},
      {"train --device gpu", "use auto, cpu, cuda or cuda:N"},
      {"train --device cpu --precision bf16", "needs a GPU"},
      {"train --out text.txt", "is a file"},
      {"train --config typo.json", "typo.json: unknown key \"stpes\"; did you mean steps?"},
      {"generate --model tiny", "has no weights"},
      {"generate --model tiny --temperature -1", "--temperature is \"-1\""},
      {"kernels compile --arch sm_999", "sm_999 is not a target"},
  };
  for (const auto& test_case : cases) {
    const auto result = fixture.run_shell(std::string("kiln ") + test_case.first);
    CHECK_MESSAGE(result.exit_code == 2, std::string(test_case.first));
    CHECK_CONTAINS(result.err, test_case.second);
    CHECK(split_string(result.err, '\n').size() == 1);
    CHECK(result.out.empty());
  }
  CHECK_FALSE(fs::exists(fixture.get_path() / "runs"));
}

TEST_CASE("without CUDA libraries --device auto falls back to the CPU and --device cuda fails") {
  const CliFixture fixture;
  const std::string command_prefix = "KILN_CUDA_PATH=/nowhere kiln ";
  CHECK_CONTAINS(fixture.run_json(command_prefix + "info")["nvrtc"]["problem"], "pip3 install");
  CHECK_CONTAINS(fixture.run_shell(command_prefix + "plan").err, "using the CPU: ");
  CHECK(fixture.run_shell(command_prefix + "plan --device cuda").exit_code == 1);
}

TEST_CASE("plan explains each variant choice and bench train reports its measurements") {
  const CliFixture fixture;
  fixture.write_contents("odd.json", R"({"n_embd": 30, "n_head": 2, "n_layer": 1})");
  CHECK_CONTAINS(fixture.run_shell("kiln plan --model odd.json --arch sm_80").out,
                 "simt (wgmma requires sm_90; flash_mma requires head_dim");
  CHECK(fixture.run_json("kiln plan --arch sm_75")["precision"] == "fp32");
  const Json benchmark = fixture.run_json("kiln bench train --device cpu --model small.json --seconds 0");
  for (const char* key : {"step_ms", "tokens_per_s", "first_step_s", "peak_gib"}) CHECK(benchmark[key].is_number());
}

}  // namespace kiln::test
