// Compares KV-cache decoding with full forward passes, and decoding strategies with uncached reference versions.
#include "eval/loss_evaluator.hpp"
#include "inference/generate.hpp"
#include "inference/log_softmax.hpp"
#include "support/decoding_utils.hpp"

namespace kiln::test {
namespace {

using Tokens = std::vector<i32>;

/// Prefills prompts of `prompt_lengths` tokens, then teacher-forces each sequence up to max_seq_len and compares the
/// logits at every position with those of a full forward pass.
void check_decode_matches_forward(const Device& device, const Model& model, const std::vector<i64>& prompt_lengths,
                                  double tolerance) {
  const i64 max_seq_len = model.config.max_seq_len;
  const i64 slot_count = std::ssize(prompt_lengths);
  const Batch sequences = make_random_batch({slot_count, max_seq_len}, model.config.vocab_size, 3);
  const std::vector<float> expected = compute_logits(device, model, sequences);
  Decoder decoder(device, model,
                  plan_decoding(model.config, {slot_count, prompt_lengths, max_seq_len, max_seq_len}, device));
  for (i64 slot = 0; slot < slot_count; ++slot)
    decoder.start_sequence(slot, std::span(sequences.inputs).subspan(slot * max_seq_len, prompt_lengths[slot]));
  for (i64 step = 0; step < max_seq_len; ++step) {
    decoder.run_decode_step();
    for (i64 slot = 0; slot < slot_count; ++slot) {
      const i64 position = prompt_lengths[slot] - 1 + step;
      if (position >= max_seq_len) continue;
      const i64 row = slot * max_seq_len + position;
      const auto expected_row = std::span(expected).subspan(row * model.config.vocab_size, model.config.vocab_size);
      CHECK_MESSAGE(compute_relative_error(decoder.get_logits(slot), expected_row) <= tolerance, model.name, " ", slot,
                    " ", position);
      position + 1 < max_seq_len ? decoder.append_token(slot, sequences.inputs[row + 1]) : decoder.clear_slot(slot);
    }
  }
}

void check_kv_cache(const Device& device, double tolerance) {
  for (const char* name : {"transformers/gpt2", "transformers/odd_untied", "transformers/unscaled", "modern/fast",
                           "modern/gated", "modern/normed"}) {
    const Model model = open_model(get_fixtures_directory() / name);
    const i64 max_seq_len = model.config.max_seq_len;
    check_decode_matches_forward(device, model, {1}, tolerance);
    check_decode_matches_forward(device, model, {3, 1, max_seq_len, 2, max_seq_len - 1, 3}, tolerance);
  }
  const ModelConfig long_context_config{
      .vocab_size = 131, .max_seq_len = 300, .hidden_size = 128, .num_layers = 2, .num_heads = 2, .init_stddev = 0.1F};
  check_decode_matches_forward(device, {"longer", long_context_config}, {70, 1, 257, 66, 67}, tolerance);
  check_decode_matches_forward(device, {"longer", long_context_config}, {3}, tolerance);
  check_decode_matches_forward(device, open_fixture_model(), std::vector<i64>(kMaxDecodeLinearRows + 1, 30), tolerance);
}

std::vector<Tokens> generate_tokens(const Device& device, const std::vector<Tokens>& prompts,
                                    const GeneratorSettings& settings, const Tokenizer* tokenizer = nullptr) {
  std::vector<Tokens> outputs;
  for (const GenerationResult& output :
       Generator(device, open_fixture_model(), tokenizer, prompts, settings).run([](const TextDelta&) {})) {
    outputs.push_back(output.tokens);
  }
  return outputs;
}

void check_sliding_window(const Device& device) {
  const Model model = open_fixture_model();
  const std::vector<Tokens> prompts = {make_random_tokens(50, model, 1), make_random_tokens(29, model, 2), {4}};
  for (const i64 stride : {1, 8, 32}) {
    Decoder decoder(device, model, plan_decoding(model.config, {3, {50, 29, 1}, 40, stride}, device));
    std::vector<Tokens> windows;
    for (const Tokens& prompt : prompts) {
      decoder.start_sequence(std::ssize(windows), prompt);
      windows.emplace_back(prompt.end() - std::min<i64>(std::ssize(prompt), 32), prompt.end());
    }
    for (const i32 token : make_random_tokens(40, model, 3)) {
      decoder.run_decode_step();
      for (i64 slot = 0; slot < 3; ++slot) {
        Tokens& window = windows[slot];
        const std::vector<double> expected = compute_next_token_log_probs(model, window);
        apply_log_softmax(decoder.get_logits(slot));
        CHECK(compute_relative_error(decoder.get_logits(slot), std::vector<float>(expected.begin(), expected.end())) <
              1e-5);
        decoder.append_token(slot, token);
        window.push_back(token);
        if (window.size() > 32) window.erase(window.begin(), window.begin() + stride);
      }
    }
  }
}

/// Beam search that generates exactly `new_token_count` tokens and scores every beam with a full forward pass.
std::vector<Tokens> run_reference_beam_search(const Model& model, const Tokens& prompt, i64 beam_count,
                                              i64 new_token_count) {
  std::vector<std::pair<double, Tokens>> beams = {{0, prompt}};
  for (i64 step = 0; step < new_token_count; ++step) {
    std::vector<std::pair<double, Tokens>> candidates;
    for (const auto& [score, tokens] : beams) {
      const auto log_probs = compute_next_token_log_probs(
          model, std::span(tokens).last(std::min(std::ssize(tokens), model.config.max_seq_len)));
      for (i32 token = 0; token < std::ssize(log_probs); ++token) {
        candidates.emplace_back(score + log_probs[token], tokens).second.push_back(token);
      }
    }
    std::sort(candidates.rbegin(), candidates.rend());
    beams.assign(candidates.begin(), candidates.begin() + beam_count);
  }
  std::vector<Tokens> outputs;
  outputs.reserve(beam_count);
  for (const auto& [score, tokens] : beams) outputs.emplace_back(tokens.end() - new_token_count, tokens.end());
  return outputs;
}

void check_beam_search(const Device& device) {
  const Model model = open_fixture_model();
  const std::vector<Tokens> prompts = {make_random_tokens(5, model, 1), make_random_tokens(28, model, 2), {9}};
  std::vector<Tokens> expected;
  for (const Tokens& prompt : prompts) {
    for (const Tokens& beam : run_reference_beam_search(model, prompt, 4, 9)) expected.push_back(beam);
  }
  CHECK(generate_tokens(device, prompts,
                        {.decoding = {.stop_criteria = {9}, .num_samples = 4, .num_beams = 4},
                         .batch_size = 8,
                         .window_stride = 1}) == expected);
}

void check_batch_size_invariance(const Device& device) {
  const Model model = open_fixture_model();
  const std::vector<Tokens> prompts = {make_random_tokens(7, model, 1), {3}, make_random_tokens(30, model, 2)};
  GeneratorSettings settings{
      .decoding = {.stop_criteria = {.max_new_tokens = 40, .stop_strings = {"A", "B", "C", "D", "E"}},
                   .num_samples = 3}};
  const std::vector<Tokens> expected =
      generate_tokens(get_cpu_device(), prompts, settings, make_byte_tokenizer().get());
  REQUIRE(expected.size() == 9);
  CHECK(expected[0] != expected[1]);
  CHECK(std::any_of(expected.begin(), expected.end(), [](const Tokens& tokens) { return tokens.size() < 10; }));
  for (const i64 batch_size : {1, 2, 4}) {
    settings.batch_size = batch_size;
    CHECK(generate_tokens(device, prompts, settings, make_byte_tokenizer().get()) == expected);
  }
  settings.decoding.seed = 2;
  CHECK(generate_tokens(device, prompts, settings, make_byte_tokenizer().get()) != expected);
}

/// Compares on-device greedy sampling, which runs ahead of the host, with an argmax of the logits on the host. Both use
/// a repetition penalty and a sliding window.
void check_greedy_decoding(const Device& device) {
  constexpr i64 kTokenCount = 70;
  constexpr double kRepetitionPenalty = 1.5;
  const Model model = open_fixture_model();
  const std::vector<Tokens> prompts = {make_random_tokens(9, model, 1), {4}};
  Decoder decoder(device, model, plan_decoding(model.config, {2, {9, 1}, kTokenCount, 20}, device));
  std::vector<Tokens> expected(2);
  for (const i64 slot : {0, 1}) decoder.start_sequence(slot, prompts[slot]);
  for (i64 step = 0; step < kTokenCount; ++step) {
    decoder.run_decode_step();
    for (const i64 slot : {0, 1}) {
      const std::span logits = decoder.get_logits(slot);
      apply_repetition_penalty(logits, decoder.get_window(slot), kRepetitionPenalty);
      decoder.append_token(
          slot, expected[slot].emplace_back(std::max_element(logits.begin(), logits.end()) - logits.begin()));
    }
  }
  const DecodingSettings decoding{.stop_criteria = {kTokenCount},
                                  .sampling = {.temperature = 0, .repetition_penalty = kRepetitionPenalty}};
  CHECK(generate_tokens(device, prompts, {.decoding = decoding, .window_stride = 20}) == expected);
}

/// Decode steps read the int8 weights, whereas loss evaluation reads their dequantized values.
void check_int8_decoding(const char* device_name, const char* precision, double tolerance) {
  const Device device = open_device({.device = device_name, .precision = precision, .int8 = true, .quiet = true});
  const Model model = open_fixture_model();
  const Batch batch = make_random_batch({1, model.config.max_seq_len}, model.config.vocab_size, 3);
  const std::vector<float> unquantized_logits = compute_logits(get_cpu_device(), model, batch);
  Decoder decoder(device, model, plan_decoding(model.config, {1, {1}, batch.seq_len}, device));
  decoder.start_sequence(0, std::span(batch.inputs).first(1));
  std::vector<float> decode_logits;
  double loss = 0;
  for (i64 position = 0; position < batch.seq_len; ++position) {
    if (position > 0) decoder.append_token(0, batch.inputs[position]);
    decoder.run_decode_step();
    const std::span logits = decoder.get_logits(0);
    decode_logits.insert(decode_logits.end(), logits.begin(), logits.end());
    apply_log_softmax(logits);
    loss -= logits[batch.targets[position]];
  }
  CHECK(compute_relative_error(decode_logits, unquantized_logits) > 1e-3);
  CHECK(compute_relative_error(decode_logits, unquantized_logits) < 5e-2);
  CHECK(
      std::abs(LossEvaluator(device, model, {{1, batch.seq_len, device.precision}}).compute_sequence_losses(batch)[0] /
                   loss -
               1) < tolerance);
}

}  // namespace

TEST_CASE("KV-cache decoding matches the logits of a full forward pass at every position" * use_all_cores()) {
  check_kv_cache(get_cpu_device(), 1e-5);
}
GPU_TEST_CASE("KV-cache decoding matches a full forward pass in fp32") {
  check_kv_cache(get_gpu_device(DType::f32), 1e-5);
}
GPU_TEST_CASE("KV-cache decoding matches a full forward pass in bf16") {
  check_kv_cache(get_gpu_device(DType::bf16), 3e-2);
}

GPU_TEST_CASE("KV-cache decoding matches a full forward pass at hidden sizes 768 and 1600") {
  // Only at these sizes do kernel launches overlap as in a real model, and load their weights in several iterations.
  for (const i64 num_heads : {12, 25}) {
    const ModelConfig wide_config{
        .vocab_size = 20000, .max_seq_len = 16, .hidden_size = 64 * num_heads, .num_layers = 3, .num_heads = num_heads};
    for (const size_t batch_size : {1, num_heads == 12 ? 64 : 16})
      check_decode_matches_forward(get_gpu_device(DType::bf16), {"wide", wide_config}, std::vector<i64>(batch_size, 1),
                                   3e-2);
    for (const i64 max_seq_len : {64, 128}) {  // prefill is fused only for max_seq_len 64 at hidden_size 768
      ModelConfig long_context_config = wide_config;
      long_context_config.max_seq_len = max_seq_len;
      check_decode_matches_forward(get_gpu_device(DType::bf16), {"prompted", long_context_config}, {max_seq_len - 4},
                                   3e-2);
    }
  }
}

TEST_CASE("decoding beyond max_seq_len uses a sliding window") { check_sliding_window(get_cpu_device()); }
GPU_TEST_CASE("decoding beyond max_seq_len uses a sliding window") { check_sliding_window(get_gpu_device(DType::f32)); }

TEST_CASE("beam search matches the reference implementation") { check_beam_search(get_cpu_device()); }
GPU_TEST_CASE("beam search matches the reference implementation") { check_beam_search(get_gpu_device(DType::f32)); }

TEST_CASE("sampled tokens depend on the seed and not on the batch size" * use_all_cores()) {
  check_batch_size_invariance(get_cpu_device());
}
GPU_TEST_CASE("sampled tokens depend on the seed and not on the batch size") {
  check_batch_size_invariance(get_gpu_device(DType::f32));
}

TEST_CASE("greedy decoding matches the argmax of the penalized logits") { check_greedy_decoding(get_cpu_device()); }
GPU_TEST_CASE("greedy decoding matches the argmax of the penalized logits") {
  check_greedy_decoding(get_gpu_device(DType::f32));
}

TEST_CASE("int8 decoding matches int8 loss evaluation and approximates the unquantized model" * use_all_cores()) {
  check_int8_decoding("cpu", "fp32", 1e-5);
}
GPU_TEST_CASE("int8 decoding matches int8 loss evaluation and approximates the unquantized model") {
  check_int8_decoding("cuda", "fp32", 1e-5);
  check_int8_decoding("cuda", "bf16", 5e-3);
}

TEST_CASE("streamed text contains only complete UTF-8 characters and no part of a stop string") {
  const auto tokenizer = make_byte_tokenizer();
  // Returns the text emitted so far after each byte of `text`, with "|" after each snapshot.
  const auto trace_streamed_text = [&](std::string_view text, const StopCriteria& stop_criteria) {
    SequenceOutput output(stop_criteria, tokenizer.get());
    std::string trace;
    for (const i32 token : tokenizer->encode(text)) {
      if (output.get_finish_reason()) break;
      output.append_token(token);
      trace += output.get_text() + "|";
    }
    return trace;
  };
  CHECK(trace_streamed_text("a“b", {}) == "a|a|a|a“|a“b|");
  CHECK(trace_streamed_text("🔥", {}) == "|||🔥|");
  CHECK(trace_streamed_text("a“", {.max_new_tokens = 3}) == "a|a|a\uFFFD|");
  CHECK(trace_streamed_text("\x80z\xe2z", {}) == "\uFFFD|\uFFFDz|\uFFFDz|\uFFFDz\uFFFDz|");
  CHECK(trace_streamed_text("xaaabc", {.stop_strings = {"aab"}}) == "x|x|x|xa|xa|");
  CHECK(trace_streamed_text("xaay", {.stop_strings = {"aab"}}) == "x|x|x|xaay|");
  CHECK(trace_streamed_text("xaa", {.max_new_tokens = 3, .stop_strings = {"aab"}}) == "x|x|xaa|");
  CHECK(trace_streamed_text("abcd", {.stop_strings = {"c", "abc"}}) == "|||");
  CHECK(trace_streamed_text({"a\0b", 3}, {.stop_strings = {"ab"}}) == "|a|");
  CHECK(trace_streamed_text({"\0b", 2}, {.ignore_eos = true}) == std::string("\0|\0b|", 5));
}

TEST_CASE("generate parses its prompt and stop-string and beam options") {
  const TrainedModelFixture fixture;
  const std::string command = "kiln generate --model run --device cpu --temperature 0 ";
  const TemporaryDirectory::CommandResult sliding_result =
      fixture.run_shell(command + "--prompt 'the kiln' --tokens 32");
  CHECK(sliding_result.out == "the kiln fires clay “hot”. the kiln \n");
  CHECK_CONTAINS(sliding_result.err, "the window slides");
  CHECK(fixture.run_json(command + "--prompt 'fires clay ' --tokens 2")["text"] == "\uFFFD");
  CHECK(fixture.run_json(command + "--prompt 'the kiln' --tokens 11 --int8")["text"] == " fires clay");
  CHECK(fixture.run_json(command + "--prompt 'the kiln' --tokens 0")["token_ids"].empty());

  for (const char* beam_option : {"--beams 1", "--beams 3"}) {
    const Json stopped =
        fixture.run_json(command + "--prompt 'the kiln' --tokens 30 --stop never --stop clay " + beam_option);
    CHECK(stopped["text"] == " fires ");
    CHECK(stopped["ended_by"] == "stop");
  }

  fixture.write_contents("two prompts.txt", "\xef\xbb\xbfthe kiln\r\n\r\nkiln fires\r\n");
  CHECK(fixture.run_shell(command + "--prompt-lines 'two prompts.txt' --tokens 5").out ==
        "--- 1 ---\nthe kiln fire\n--- 2 ---\nkiln fires clay\n");
  const Json multi_prompt_result =
      fixture.run_json(command + "--prompt '[a, b]' --prompt 'kiln fires' --samples 2 --tokens 5");
  REQUIRE(multi_prompt_result["continuations"].size() == 4);
  CHECK(multi_prompt_result["continuations"][1]["prompt"] == "[a, b]");
  CHECK(multi_prompt_result["continuations"][3]["text"] == " clay");
  CHECK(fixture.run_json("echo 'kiln fires' | " + command + "--prompt-file - --tokens 5")["text"] == " clay");
  CHECK(fixture.run_json(command + "--prompt '' --tokens 5") == fixture.run_json(command + "--prompt '\n' --tokens 5"));

  fixture.check_rejected(command + "--stop ''", "--stop is empty");
  fixture.check_rejected(command + "--beams 2 --top-k 5", "beam search (--beams) does not sample");
  fixture.check_rejected(command + "--beams 2 --samples 3", "raise --beams");
  fixture.check_rejected(command + "--beams 4 --batch 2", "raise --batch");
  fixture.check_rejected(command + "--stride 17", "at most 16");
  fixture.check_rejected(command + "--samples 1e12", "would exceed the limit of");
  fixture.check_rejected(command + "--prompt-file absent.txt", "absent.txt");
  fixture.check_rejected(command + "--prompt-lines /dev/null", "contains no prompts");

  const Json benchmark =
      fixture.run_json("kiln bench generate --model small.json --batch 3 --prompt-tokens 5 --tokens 20 --seconds 0");
  CHECK(benchmark["tokens_per_s"] > 0);
}

}  // namespace kiln::test
