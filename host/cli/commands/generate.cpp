#include "inference/generate.hpp"

#include "base/json.hpp"
#include "cli/commands/commands.hpp"
#include "cli/sampling_options.hpp"
#include "data/prompts.hpp"

namespace kiln::cli {
namespace {

struct GenerateOptions {
  GenerateSettings generate;
  DeviceSettings device;
  bool json = false;
};

void reject_sampling_with_beam_search(const DecodingSettings& decoding) {
  const SamplingSettings& sampling = decoding.sampling;
  const SamplingSettings defaults;
  const bool has_custom_temperature = sampling.temperature != defaults.temperature && sampling.temperature != 0;
  if (decoding.num_beams > 1 &&
      (has_custom_temperature || sampling.top_k != defaults.top_k || sampling.top_p != defaults.top_p)) {
    throw_invalid_input("beam search (--beams) does not sample; omit --temperature, --top-k and --top-p");
  }
}

void print_json(const GenerateSettings& settings, const std::vector<GenerationResult>& results) {
  constexpr std::string_view kFinishReasons[] = {"length", "end_of_text", "stop"};
  OrderedJson outputs = OrderedJson::array();
  for (const GenerationResult& result : results) {
    outputs.push_back({{"text", result.text},
                       {"token_ids", result.tokens},
                       {"ended_by", kFinishReasons[static_cast<int>(result.finish_reason)]}});
  }
  OrderedJson json = outputs.front();
  if (results.size() > 1) {
    for (size_t i = 0; i < results.size(); ++i) outputs[i]["prompt"] = settings.prompts[results[i].prompt_index];
    json["continuations"] = std::move(outputs);
  }
  fmt::print("{}\n", serialize_json(json, -1));
}

void run_generate(GenerateOptions& options) {
  GenerateSettings& settings = options.generate;
  reject_sampling_with_beam_search(settings.generator.decoding);
  if (settings.prompts.empty()) settings.prompts.emplace_back();
  if (options.json) return print_json(settings, run_generation(settings, options.device, [](const TextDelta&) {}));

  const bool has_multiple_outputs = settings.prompts.size() > 1 || settings.generator.decoding.num_samples > 1;
  i64 started_count = 0;
  run_generation(settings, options.device, [&](const TextDelta& delta) {
    if (delta.output_index == started_count) {
      if (has_multiple_outputs) fmt::print("{}--- {} ---\n", started_count > 0 ? "\n" : "", started_count + 1);
      fmt::print("{}", settings.prompts[delta.prompt_index]);
      ++started_count;
    }
    fmt::print("{}", delta.text);
    std::fflush(stdout);
  });
  fmt::print("\n");
}

void add_prompt_options(Command& command, std::vector<std::string>& prompts) {
  command.add_text("--prompt", "TEXT", "Prompt text; repeat the option for multiple prompts",
                   [&prompts](const std::string& text) { prompts.push_back(text); });
  command.add_text("--prompt-file", "FILE", "Read one prompt from a file; - reads standard input",
                   [&prompts](const std::string& path) { prompts.push_back(read_prompt(path)); });
  command.add_text("--prompt-lines", "FILE", "Read one prompt per line from a file; - reads standard input",
                   [&prompts](const std::string& path) {
                     for (std::string& line : read_prompt_lines(path)) prompts.push_back(std::move(line));
                   });
}

void add_generate_command(Command& root) {
  Command& command = root.add_subcommand("generate", "Generate text from a prompt",
                                         "kiln generate --model gpt2 --prompt 'The kiln was' --tokens 100 --top-p 0.9");
  auto& options = command.create_options<GenerateOptions>();
  GeneratorSettings& generator = options.generate.generator;
  DecodingSettings& decoding = generator.decoding;
  command.add_text("--model", "M", "Model directory, llm.c .bin file or Hugging Face Hub model ID such as gpt2",
                   options.generate.model);
  command.add_text("--tokenizer", "T",
                   "Tokenizer: bytes, gpt2, a Hub model ID, a directory or a file (default: the model's tokenizer)",
                   options.generate.tokenizer);
  add_prompt_options(command, options.generate.prompts);
  command.add_number("--tokens", kNonNegativeRange, "Maximum number of new tokens per sequence",
                     decoding.stop_criteria.max_new_tokens);
  command.add_text("--stop", "TEXT", "Stop string, excluded from the output text; can be repeated",
                   [&decoding](const std::string& text) { decoding.stop_criteria.stop_strings.push_back(text); });
  command.add_flag("--ignore-end-of-text", "Continue generating after the end-of-text (EOS) token",
                   decoding.stop_criteria.ignore_eos);
  add_sampling_options(command, decoding.sampling);
  command.add_number("--seed", kSeedRange, "Random seed for sampling", decoding.seed);
  command.add_number("--samples", kPositiveRange, "Number of sequences to return per prompt", decoding.num_samples);
  command.add_number("--beams", {1, 1024}, "Number of beams; values above 1 use beam search instead of sampling",
                     decoding.num_beams);
  command.add_number("--length-penalty", {-10, 10}, "Beam search length penalty: score = log-probability / length^X",
                     decoding.length_penalty);
  command.add_number("--batch", kGenerationBatchSizeRange,
                     "Maximum batch size in sequences (default: 64 on a GPU, 16 on the CPU)", generator.batch_size);
  command.add_number("--stride", kPositiveRange,
                     "Number of oldest tokens to drop when the context is full (default: 1/4 of the context length)",
                     generator.window_stride);
  command.add_config_option();
  add_device_options(command, options.device);
  add_inference_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_generate(options); });
}

const Registration generate_registration(30, add_generate_command);

}  // namespace
}  // namespace kiln::cli
