#include "eval/evaluate.hpp"

#include "base/json.hpp"
#include "support/decoding_utils.hpp"

namespace kiln::test {
namespace {

/// Returns the cross-entropy of the last element of `tokens`, from a forward pass over the preceding tokens.
double compute_last_token_loss(const Model& model, std::span<const i32> tokens) {
  return -compute_next_token_log_probs(model, tokens.first(tokens.size() - 1))[tokens.back()];
}

void check_sliding_window_loss(const Device& device, double tolerance) {
  const Model model = open_fixture_model();
  const TemporaryDirectory temp_dir;
  const std::vector<i32> tokens = make_random_tokens(41, model, 1);
  const TokenDataset dataset =
      TokenDataset::load({temp_dir.write_contents("a.bin", make_shard(tokens))}, nullptr, model.config.vocab_size);
  for (const WindowSettings& windows : {WindowSettings{16, 8}, {16, 16, 2}, {16, 1, 7}, {7, 5, 1}, {32, 32}, {1, 1}}) {
    double expected = 0;
    for (i64 target = 1; target < 41; ++target) {
      const i64 start = round_up(std::max<i64>(target - windows.seq_len, 0), windows.stride);
      expected += compute_last_token_loss(model, std::span(tokens).subspan(start, target - start + 1)) / 40;
    }
    const LanguageModelScore score = evaluate_language_model(device, model, dataset, nullptr, windows);
    CHECK(score.token_count == 40);
    CHECK(score.get_mean_loss() == doctest::Approx(expected).epsilon(tolerance));
  }
  const LanguageModelScore two_token_score = evaluate_language_model(device, model, dataset.slice(0, 2), nullptr, {});
  CHECK(two_token_score.get_mean_loss() ==
        doctest::Approx(compute_last_token_loss(model, std::span(tokens).first(2))).epsilon(10 * tolerance));
  CHECK_CONTAINS(
      expect_invalid_input([&] { evaluate_language_model(device, model, dataset.slice(0, 1), nullptr, {}); }),
      "no targets to evaluate");
}

void check_multiple_choice(const Device& device) {
  const Model model = open_fixture_model();
  constexpr i64 kWindowSize = 24;
  std::vector<MultipleChoiceExample> mean_loss_examples;
  std::vector<MultipleChoiceExample> total_loss_examples;
  for (i64 i = 0; i < 12; ++i) {
    MultipleChoiceExample example{make_random_tokens(1 + 3 * i, model, i)};
    std::vector<double> total_losses;
    std::vector<double> mean_losses;
    for (i64 n = 0; n < 2 + i % 3; ++n) {
      const auto ending = example.endings.emplace_back(make_random_tokens(1 + (i + 2 * n) % 5, model, 100 + 4 * i + n));
      std::vector<i32> tokens = example.context;
      tokens.erase(tokens.begin(), tokens.end() - std::min(tokens.size(), kWindowSize + 1 - ending.size()));
      double total_loss = 0;
      for (const i32 token : ending) {
        tokens.push_back(token);
        total_loss += compute_last_token_loss(model, tokens);
      }
      total_losses.push_back(total_loss);
      mean_losses.push_back(total_loss / std::ssize(ending));
    }
    mean_loss_examples.emplace_back(example).label =
        std::min_element(mean_losses.begin(), mean_losses.end()) - mean_losses.begin();
    total_loss_examples.emplace_back(example).label =
        std::min_element(total_losses.begin(), total_losses.end()) - total_losses.begin();
  }
  const MultipleChoiceScore score = evaluate_multiple_choice(device, model, mean_loss_examples, {kWindowSize});
  CHECK(score.correct_by_mean_loss == 12);
  CHECK(score.correct_by_total_loss < 12);
  CHECK(evaluate_multiple_choice(device, model, total_loss_examples, {kWindowSize, 0, 1}).correct_by_total_loss == 12);
  CHECK(evaluate_multiple_choice(device, model, {{{5}, {{7, 8}, {7, 8}}, 0}}, {}).correct_by_mean_loss == 1);
}

std::string read_multiple_choice_fixture(const char* extension) {
  return read_file(get_fixtures_directory() / "formats/questions" / (std::string("three.") + extension));
}

auto to_comparable_tuples(const std::vector<MultipleChoiceExample>& examples) {
  std::vector<std::tuple<std::vector<i32>, std::vector<std::vector<i32>>, i64>> tuples;
  tuples.reserve(examples.size());
  for (const MultipleChoiceExample& example : examples)
    tuples.emplace_back(example.context, example.endings, example.label);
  return tuples;
}

}  // namespace

TEST_CASE("sliding-window evaluation counts each target once with equal weight") {
  check_sliding_window_loss(get_cpu_device(), 1e-5);
}
GPU_TEST_CASE("sliding-window evaluation counts each target once in fp32") {
  check_sliding_window_loss(get_gpu_device(DType::f32), 1e-5);
}
GPU_TEST_CASE("sliding-window evaluation counts each target once in bf16") {
  check_sliding_window_loss(get_gpu_device(DType::bf16), 3e-3);
}

TEST_CASE("multiple-choice evaluation selects the ending with the minimum loss") {
  check_multiple_choice(get_cpu_device());
}
GPU_TEST_CASE("multiple-choice evaluation selects the ending with the minimum loss") {
  check_multiple_choice(get_gpu_device(DType::f32));
}

TEST_CASE("the llm.c and JSON Lines multiple-choice formats parse to identical examples") {
  const auto tokenizer = make_byte_tokenizer();
  const std::vector<MultipleChoiceExample> examples = parse_llmc_multiple_choice(read_multiple_choice_fixture("bin"));
  REQUIRE(examples.size() == 3);
  CHECK(examples[2].context == tokenizer->encode("when it cools"));
  CHECK(examples[2].endings[examples[2].label] == tokenizer->encode(" we open it"));
  CHECK(to_comparable_tuples(parse_multiple_choice_jsonl(read_multiple_choice_fixture("jsonl"), *tokenizer)) ==
        to_comparable_tuples(examples));

  std::string bom_crlf_contents = "\xef\xbb\xbf";
  for (const char byte : read_multiple_choice_fixture("jsonl"))
    bom_crlf_contents += byte == '\n' ? "\r \r\n" : std::string(1, byte);
  CHECK(to_comparable_tuples(parse_multiple_choice_jsonl(bom_crlf_contents, *tokenizer)) ==
        to_comparable_tuples(examples));
  CHECK(parse_multiple_choice_jsonl(R"({"ctx": "", "endings": ["a", "b"], "label": "1"})", *tokenizer)[0].label == 1);
}

TEST_CASE("multiple-choice files are detected by the endings key regardless of whitespace") {
  const TemporaryDirectory temp_dir;
  CHECK(is_multiple_choice_file(
      temp_dir.write_contents("a.jsonl", R"({"ctx" : "endings", "endings" : ["a", "b"], "label" : 0})")));
  CHECK_FALSE(is_multiple_choice_file(temp_dir.write_contents("b.jsonl", R"({"title": "endings", "text": "a"})")));
}

TEST_CASE("an invalid multiple-choice example is reported with its line number or index") {
  const auto get_line_error = [](const std::string& line) {
    return expect_invalid_input([&] {
      parse_multiple_choice_jsonl(read_multiple_choice_fixture("jsonl") + "\n" + line, *make_byte_tokenizer());
    });
  };
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", "endings": ["b", "c"]})"), "line 5: missing key \"label\"");
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", "endings": ["b", "c"], "label": ""})"), "the label is \"\"");
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", "endings": ["b", "c"], "label": 2})"), "from 0 to 1");
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", "endings": ["b", 3], "label": 0})"), "a list of strings");
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", "endings": ["b"], "label": 0})"), "at least 2");
  CHECK_CONTAINS(get_line_error(R"({"ctx": "a", )"), "line 5: not valid JSON: parse error at column 14");

  const std::string file_contents = read_multiple_choice_fixture("bin");
  for (size_t size = 0; size < file_contents.size(); ++size) {
    CHECK(!expect_invalid_input([&] { parse_llmc_multiple_choice(file_contents.substr(0, size)); }).empty());
  }
  const auto get_error_with_byte = [&](size_t offset, char byte) {
    return expect_invalid_input(
        [&] { parse_llmc_multiple_choice(std::string(file_contents).replace(offset, 1, 1, byte)); });
  };
  CHECK_CONTAINS(get_error_with_byte(11, 0x7f), "the header declares an invalid count");
  CHECK_CONTAINS(get_error_with_byte(8, 2), "trailing bytes after the 2 examples");
  CHECK_CONTAINS(get_error_with_byte(1024, 0), "example 1: missing the start delimiter");
  CHECK_CONTAINS(get_error_with_byte(1026, 2), "the declared size is 2 bytes");
}

TEST_CASE("eval reports loss metrics for text and accuracy for multiple-choice data") {
  const TrainedModelFixture fixture;
  const auto run_eval = [&](const std::string& options) {
    return fixture.run_json("kiln eval --model run --device cpu " + options);
  };
  const Json text_result = run_eval("--data text.txt --stride 4");
  CHECK(text_result["tokens"] == fixture.read_contents("text.txt").size() - 1);
  CHECK(text_result["loss"] < run_eval("--data text.txt")["loss"]);
  CHECK(text_result["perplexity"].get<double>() == doctest::Approx(std::exp(text_result["loss"].get<double>())));
  CHECK(text_result["bits_per_byte"].get<double>() == doctest::Approx(text_result["loss"].get<double>() / std::log(2)));
  CHECK(run_eval("--data text.txt --tokens 33")["tokens"] == 33);

  fixture.write_contents("pairs.jsonl", R"({"prompt": "the kiln", "completion": " fires"})");
  CHECK(run_eval("--data pairs.jsonl")["tokens"] == 6);

  fixture.write_contents("q [1].jsonl", read_multiple_choice_fixture("jsonl"));
  fixture.write_contents("q.bin", read_multiple_choice_fixture("bin"));
  CHECK(run_eval("--data q*.jsonl") == run_eval("--data q.bin"));
  const Json combined_result = run_eval("--data q.bin text.txt --questions 1");
  CHECK(combined_result["accuracy"] == 1);
  CHECK(combined_result["questions"] == 1);
  CHECK(combined_result["tokens"] == text_result["tokens"]);

  fixture.check_rejected("kiln eval --model tiny --data text.txt", "has no weights");
  fixture.check_rejected("kiln eval --model run", "requires --data");
  fixture.check_rejected("kiln eval --model run --data text.txt --stride 17", "use at most 16");
  fixture.check_rejected("kiln eval --model run --data text.txt --seq 17", "at most 16");
  fixture.check_rejected("kiln eval --model run --data q.bin --seq 8", "q.bin: question 1: an ending has 11 tokens");
}

}  // namespace kiln::test
