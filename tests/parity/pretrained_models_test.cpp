// Tests with the pretrained gpt2 and distilgpt2 from the hub. Their text is Debian's copy of the GPL and, if
// KILN_TEST_TEXT is its path, also Tiny Shakespeare. KILN_TEST_PYTHON is a Python interpreter with transformers.
// tools/fixtures/make_real_fixtures.py generated the expected values.
#include "base/json.hpp"
#include "hub/download.hpp"
#include "hub/http.hpp"
#include "inference/sequence_output.hpp"
#include "runtime/model_tokenizer.hpp"
#include "support/model_utils.hpp"
#include "support/reference_bpe.hpp"

namespace kiln::test {
namespace {

constexpr std::array kPretrainedModels = {"openai-community/gpt2", "distilbert/distilgpt2"};
constexpr const char* kLicensePath = "/usr/share/common-licenses/GPL-3";

bool is_model_available(const char* model) {
  if (HubRepository(model, DownloadPolicy::never).is_cached(kWeightsFileName)) return true;
  try {
    if (is_offline_mode()) return false;
    const HttpResponse response =
        send_request({.url = make_hub_url(model, "main", kWeightsFileName), .timeout_seconds = 5});
    return response.error_message.empty() && response.status < 400;
  } catch (const Error&) {
    return false;
  }
}

bool check_hub() {
  static const bool is_available = std::all_of(kPretrainedModels.begin(), kPretrainedModels.end(), is_model_available);
  return check_resource("hub", is_available);
}

bool check_hub_and_text() {
  return check_hub() && check_resource(kLicensePath, fs::exists(kLicensePath) || get_env("KILN_TEST_TEXT"));
}

/// Returns the available texts by name. A name is the prefix of that text's keys in real_models.json.
std::map<std::string, std::string> read_test_texts() {
  std::map<std::string, std::string> texts;
  if (fs::exists(kLicensePath)) {
    texts["license"] = read_file(kLicensePath);
    REQUIRE_MESSAGE(texts["license"].size() == 35'149,
                    "the expected values are for another revision of the GPL-3 file");
  }
  if (const auto path = get_env("KILN_TEST_TEXT")) texts["shakespeare"] = read_file(*path);
  return texts;
}

Json read_expected_results() { return read_json_object(get_fixtures_directory() / "real_models.json"); }

/// Returns the prefix of `text` that almost fills the context window.
std::string get_context_prefix(const std::string& text_name, const std::string& text) {
  return text.substr(0, read_expected_results().at(text_name + "_bytes"));
}

Json run_json_command(const TemporaryDirectory& temp_dir, const std::string& command) {
  const auto result = temp_dir.run_shell(command);
  REQUIRE_MESSAGE(result.exit_code == 0, result.err);
  return Json::parse(result.out);
}

double evaluate_loss(const TemporaryDirectory& temp_dir, const std::string& model) {
  return run_json_command(temp_dir, "kiln eval --device cpu --json --data text.txt --model " + model)["loss"];
}

void check_pretrained_losses(const std::string& text, const std::string& key) {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("text.txt", text);
  for (const char* model : kPretrainedModels) {
    const double difference =
        std::abs(evaluate_loss(temp_dir, model) - read_expected_results()[model][key].get<double>());
    CHECK(difference < 1e-4);
    fmt::print("{} {}: absolute difference from transformers {:.1e}\n", model, key, difference);
  }
}

/// Builds llm.c's first batch. llm.c starts a document after each empty line and keeps that line.
Batch make_llmc_batch(const std::string& text, const Tokenizer& tokenizer) {
  constexpr size_t kBatchSize = 4;
  constexpr size_t kSeqLen = 64;
  std::vector<i32> tokens;
  for (size_t start = 0, end = 0; tokens.size() <= kBatchSize * kSeqLen; start = end) {
    end = text.find("\n\n", start);
    REQUIRE(end != std::string::npos);
    end += 2;
    tokens.push_back(tokenizer.get_eos_id());
    for (const i32 token : tokenizer.encode(text.substr(start, end - start))) tokens.push_back(token);
  }
  Batch batch{kSeqLen};
  for (size_t row = 0; row < kBatchSize; ++row)
    batch.append_sequence(std::span(tokens).subspan(row * kSeqLen, kSeqLen + 1));
  return batch;
}

void check_training_losses(const std::string& text, OptimizerSettings optimizer,
                           const std::array<double, 10>& expected_losses) {
  Model model = open_model(kPretrainedModels[0]);
  model.config.embedding_dropout = model.config.attention_dropout = model.config.residual_dropout = 0;
  const Batch batch = make_llmc_batch(text, *load_model_tokenizer(model, ""));
  optimizer.learning_rate = 1e-4;
  optimizer.lr_schedule = LrSchedule::constant;
  Trainer trainer(get_cpu_device(), model, {batch.get_batch_size(), batch.seq_len}, optimizer, 1);
  double max_error = 0;
  for (i64 step = 1; step <= std::ssize(expected_losses); ++step) {
    const double loss = run_step(trainer, step, batch).loss;
    CHECK_MESSAGE(std::abs(loss - expected_losses[step - 1]) < 1e-3, "step ", step, ": ", loss);
    max_error = std::max(max_error, std::abs(loss - expected_losses[step - 1]));
  }
  fmt::print("10 steps with beta2 {}: max loss difference {:.1e}\n", optimizer.beta2, max_error);
}

void check_fine_tuned_model(const std::string& text) {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("all.txt", text);
  temp_dir.write_contents("text.txt", text.substr(0, 1000));
  run_json_command(
      temp_dir,
      "kiln train --model gpt2 --data all.txt --steps 5 --batch 2 --seq 64 --eval-tokens 128 --out run --device cpu "
      "--json");
  const Json transformers_result =
      run_json_command(temp_dir, fmt::format("\"$KILN_TEST_PYTHON\" '{}' run/model text.txt",
                                             fs::absolute("tools/transformers_loss.py").string()));
  const double initial_loss = evaluate_loss(temp_dir, "gpt2");
  const double fine_tuned_loss = evaluate_loss(temp_dir, "run/model");
  CHECK(fine_tuned_loss < initial_loss);
  CHECK(std::abs(fine_tuned_loss - transformers_result["loss"].get<double>()) < 1e-4);
  CHECK(transformers_result["unmatched_weights"].empty());
  fmt::print("fine-tuning changed the loss from {:.6f} to {:.6f}; transformers: {}\n", initial_loss, fine_tuned_loss,
             transformers_result.dump());
}

}  // namespace

CONDITIONAL_TEST_CASE("hub: the loss of pretrained models matches transformers" * use_all_cores(), check_hub()) {
  check_pretrained_losses(read_expected_results()["passage"], "passage_loss");
}

CONDITIONAL_TEST_CASE("hub: the GPT-2 tokenizer produces the expected ids and decodes them to the original bytes",
                      check_hub()) {
  const auto tokenizer = load_tokenizer(resolve_tokenizer_path("gpt2"));
  CHECK(tokenizer->get_eos_id() == 50256);
  for (const auto& [text, ids] : std::map<std::string, std::vector<i32>>{{"y is ?", {88, 318, 5633}},
                                                                         {"a   b", {64, 220, 220, 275}},
                                                                         {"a\r\nb", {64, 201, 198, 65}},
                                                                         {"\xe2\x80\x9c", {447, 250}}}) {
    CHECK(tokenizer->encode(text) == ids);
    CHECK(decode_tokens(*tokenizer, ids) == text);
  }
}

CONDITIONAL_TEST_CASE("hub: a two-token UTF-8 character is streamed when complete and replaced when truncated",
                      check_hub()) {
  const auto tokenizer = load_tokenizer(resolve_tokenizer_path("gpt2"));
  const auto get_streamed_text = [&](const StopCriteria& stop_criteria, const std::vector<i32>& tokens) {
    SequenceOutput output(stop_criteria, tokenizer.get());
    for (const i32 token : tokens) output.append_token(token);
    return output.get_text();
  };
  CHECK(get_streamed_text({}, {447}).empty());
  CHECK(get_streamed_text({}, {447, 250}) == "\xe2\x80\x9c");
  CHECK(get_streamed_text({.max_new_tokens = 1}, {447}) == "\uFFFD");
}

CONDITIONAL_TEST_CASE("hub: 100 greedy tokens from pretrained models match transformers" * use_all_cores(),
                      check_hub()) {
  const TemporaryDirectory temp_dir;
  for (const char* model : kPretrainedModels) {
    const Json result = run_json_command(
        temp_dir, fmt::format("kiln generate --device cpu --json --temperature 0 --tokens 100 --model {} --prompt {}",
                              model, read_expected_results()["prompt"].dump()));
    CHECK(result["token_ids"].size() == 100);
    CHECK(result["token_ids"] == read_expected_results()[model]["greedy"]);
  }
}

CONDITIONAL_TEST_CASE("hub: the loss of pretrained models over a full context matches transformers",
                      check_hub_and_text()) {
  for (const auto& [name, text] : read_test_texts())
    check_pretrained_losses(get_context_prefix(name, text), name + "_loss");
}

CONDITIONAL_TEST_CASE("hub: int8 increases the perplexity of gpt2 by at most 1%", check_hub_and_text()) {
  const TemporaryDirectory temp_dir;
  for (const auto& [name, text] : read_test_texts()) {
    temp_dir.write_contents("text.txt", get_context_prefix(name, text));
    const double fp32_loss = read_expected_results()[kPretrainedModels[0]].at(name + "_loss");
    CHECK(std::exp(evaluate_loss(temp_dir, "gpt2 --int8") - fp32_loss) <= 1.01);
  }
}

CONDITIONAL_TEST_CASE("hub: ten training steps match the losses of PyTorch and llm.c" * use_all_cores(),
                      check_hub_and_text()) {
  // The settings of llm.c's test_gpt2.c and test_gpt2.cu. The former also applies weight decay to 1-D parameters; kiln
  // does not.
  constexpr OptimizerSettings kLlmcCpuSettings{.beta2 = 0.999F, .weight_decay = 0.01F, .max_grad_norm = 0};
  constexpr OptimizerSettings kLlmcCudaSettings{.beta2 = 0.95F, .weight_decay = 0, .max_grad_norm = 1};
  const auto texts = read_test_texts();
  if (texts.contains("license"))
    check_training_losses(texts.at("license"), kLlmcCpuSettings, read_expected_results().at("license_training_losses"));
  if (texts.contains("shakespeare")) {  // the losses that those two files list
    check_training_losses(
        texts.at("shakespeare"), kLlmcCpuSettings,
        {5.270007, 4.059707, 3.375123, 2.800783, 2.315382, 1.849029, 1.394656, 0.999147, 0.624080, 0.376511});
    check_training_losses(
        texts.at("shakespeare"), kLlmcCudaSettings,
        {5.270009, 4.060681, 3.320085, 2.717550, 2.181066, 1.653923, 1.168050, 0.736873, 0.401021, 0.187493});
  }
}

// Unlike random weights, pretrained weights give residual activations in the thousands and logits far from zero.
CONDITIONAL_TEST_CASE(
    "GPU and hub: eval and train losses of pretrained models in default precision are within 0.01 of fp32" *
        use_all_cores(),
    check_gpu() && check_hub()) {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("text.txt", read_expected_results()["passage"].get<std::string>());
  for (const char* model : kPretrainedModels) {
    for (const char* subcommand : {"eval", "train --val text.txt --steps 5 --batch 2 --seq 32 --out run --overwrite"}) {
      const std::string command =
          fmt::format("kiln {} --device cuda --json --data text.txt --model {}", subcommand, model);
      const double default_precision_loss = run_json_command(temp_dir, command)["loss"];
      const double fp32_loss = run_json_command(temp_dir, command + " --precision fp32")["loss"];
      CHECK_MESSAGE(std::abs(default_precision_loss - fp32_loss) < 0.01, command);
    }
  }
}

CONDITIONAL_TEST_CASE("hub and KILN_TEST_PYTHON: transformers loads a fine-tuned gpt2 and computes the same loss",
                      check_hub_and_text() &&
                          check_resource("KILN_TEST_PYTHON", get_env("KILN_TEST_PYTHON").has_value())) {
  for (const auto& [name, text] : read_test_texts()) check_fine_tuned_model(text);
}

}  // namespace kiln::test
