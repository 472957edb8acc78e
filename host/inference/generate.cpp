#include "inference/generate.hpp"

#include <algorithm>
#include <deque>

#include "base/error.hpp"
#include "base/text.hpp"
#include "math/random.h"
#include "runtime/micro_batch_planner.hpp"
#include "runtime/model_tokenizer.hpp"

namespace kiln {
namespace {

using Prompts = std::vector<std::vector<i32>>;

constexpr i64 kMaxOutputCount = 1'000'000;

/// A request is one DecodingStrategy: a beam search per prompt, or otherwise one sampled sequence per sample.
i64 count_requests_per_prompt(const DecodingSettings& decoding_settings) {
  return decoding_settings.num_beams > 1 ? 1 : decoding_settings.num_samples;
}

i64 get_window_stride(const GeneratorSettings& settings, const ModelConfig& config) {
  return settings.window_stride > 0 ? settings.window_stride : ceil_div(config.max_seq_len, 4);
}

void validate_generator_settings(const GeneratorSettings& settings, const ModelConfig& config, i64 prompt_count) {
  const DecodingSettings& decoding_settings = settings.decoding;
  if (settings.window_stride > config.max_seq_len) {
    throw_invalid_input("--stride is {}, but the model's n_positions allows at most {}", settings.window_stride,
                        config.max_seq_len);
  }
  if (decoding_settings.num_beams > 1 && decoding_settings.num_samples > decoding_settings.num_beams) {
    throw_invalid_input("--samples is {}, but must not exceed the {} beams; raise --beams",
                        decoding_settings.num_samples, decoding_settings.num_beams);
  }
  if (settings.batch_size > 0 && settings.batch_size < decoding_settings.num_beams) {
    throw_invalid_input("--batch is {}, but must be at least the number of beams, {}; raise --batch",
                        settings.batch_size, decoding_settings.num_beams);
  }
  if (decoding_settings.num_samples > kMaxOutputCount / prompt_count) {
    throw_invalid_input("{} with {} --samples each would exceed the limit of {} output sequences",
                        pluralize(prompt_count, "prompt"), format_count(decoding_settings.num_samples),
                        format_count(kMaxOutputCount));
  }
  for (const std::string& stop_string : decoding_settings.stop_criteria.stop_strings) {
    if (stop_string.empty()) throw_invalid_input("--stop is empty; specify a stop string");
  }
}

/// Without --batch, reduces the device's default batch size as far as necessary for the plan to fit in memory.
DecodePlan plan_generation(const Device& device, const ModelConfig& config, const Tokenizer* tokenizer,
                           const Prompts& prompts, const GeneratorSettings& settings) {
  validate_generator_settings(settings, config, std::ssize(prompts));
  const DecodingSettings& decoding_settings = settings.decoding;
  DecodeLimits limits{.max_new_tokens = decoding_settings.stop_criteria.max_new_tokens,
                      .window_stride = get_window_stride(settings, config)};
  if (decoding_settings.num_beams == 1)
    limits.sampler_config =
        SamplerConfig{decoding_settings.sampling, get_sampled_vocab_size(config.vocab_size, tokenizer)};
  for (const std::vector<i32>& prompt : prompts) limits.prompt_lengths.push_back(std::ssize(prompt));

  const i64 default_batch_size = device.is_gpu() ? 64 : 16;
  const i64 batch_size = settings.batch_size > 0 ? settings.batch_size : default_batch_size;
  const i64 available_bytes = get_available_memory_bytes(device);
  const i64 max_request_count = std::clamp<i64>(batch_size / decoding_settings.num_beams, 1,
                                                std::ssize(prompts) * count_requests_per_prompt(decoding_settings));
  auto largest = find_largest_fitting_plan(
      settings.batch_size > 0 ? max_request_count : 1, max_request_count,
      [&](i64 request_count) {
        limits.slot_count = request_count * decoding_settings.num_beams;
        return plan_decoding(config, limits, device);
      },
      [&](const DecodePlan& decode_plan) { return decode_plan.plan.get_total_bytes() <= available_bytes; });
  if (!largest.fits) {
    throw_invalid_input(
        "decoding a batch of {} needs {}, but only {} of {} is available; use a smaller --batch, --beams, --tokens "
        "or model",
        pluralize(largest.size * decoding_settings.num_beams, "sequence"),
        format_bytes(largest.candidate.plan.get_total_bytes()), format_bytes(available_bytes), device.name);
  }
  return std::move(largest.candidate);
}

/// Called before generation, so that the log lines do not interleave with the streamed text.
void log_context_overflow(const Prompts& prompts, const GeneratorSettings& settings, const ModelConfig& config) {
  i64 max_prompt_length = 0;
  for (const std::vector<i32>& prompt : prompts) max_prompt_length = std::max(max_prompt_length, std::ssize(prompt));
  if (max_prompt_length > config.max_seq_len) {
    log_info("a prompt of {} tokens exceeds the model's context length, and is truncated to its last {} tokens",
             max_prompt_length, config.max_seq_len);
  }
  if (std::min(max_prompt_length, config.max_seq_len) + settings.decoding.stop_criteria.max_new_tokens - 1 >
      config.max_seq_len) {
    log_info(
        "beyond the model's context length of {} tokens the window slides, dropping the oldest {} tokens each time "
        "(--stride)",
        config.max_seq_len, get_window_stride(settings, config));
  }
}

}  // namespace

Prompts encode_prompts(const std::vector<std::string>& texts, const Tokenizer& tokenizer, const ModelConfig& config) {
  Prompts prompts;
  for (const std::string& text : texts) {
    std::vector<i32>& tokens = prompts.emplace_back(tokenizer.encode(text));
    if (tokens.empty()) tokens.push_back(tokenizer.get_bos_id());
    if (const i32 max_token_id = *std::max_element(tokens.begin(), tokens.end()); max_token_id >= config.vocab_size) {
      throw_invalid_input("prompt {} has token ID {}, but the model's vocab_size is {}", prompts.size(), max_token_id,
                          config.vocab_size);
    }
  }
  return prompts;
}

Generator::Generator(const Device& device, const Model& model, const Tokenizer* tokenizer, Prompts prompts,
                     const GeneratorSettings& settings)
    : tokenizer_(tokenizer),
      prompts_(std::move(prompts)),
      decoding_settings_(settings.decoding),
      decoder_(device, model, plan_generation(device, model.config, tokenizer, prompts_, settings)) {}

std::unique_ptr<DecodingStrategy> Generator::start_request(i64 request_index, i64 first_slot) {
  const DecodingContext context{decoder_, first_slot, decoding_settings_, tokenizer_};
  if (decoding_settings_.num_beams > 1) return make_beam_search(context, prompts_[request_index]);
  const i64 prompt_index = request_index / decoding_settings_.num_samples;
  const u64 rng_key =
      random_bits(random_bits(derive_rng_key(decoding_settings_.seed, RandomStream::sampling), prompt_index),
                  request_index % decoding_settings_.num_samples);
  return make_sampling_strategy(context, prompts_[prompt_index], rng_key);
}

std::vector<GenerationResult> Generator::run(const StreamCallback& on_text_delta) {
  std::vector<GenerationResult> results;
  if (decoding_settings_.stop_criteria.max_new_tokens == 0) {
    for (i64 i = 0; i < std::ssize(prompts_) * decoding_settings_.num_samples; ++i) {
      on_text_delta({i, results.emplace_back(GenerationResult{i / decoding_settings_.num_samples}).prompt_index});
    }
    return results;
  }

  const i64 request_count = std::ssize(prompts_) * count_requests_per_prompt(decoding_settings_);
  std::vector<DecodingStrategy*> active_requests(decoder_.get_slot_count() / decoding_settings_.num_beams);
  std::deque<std::unique_ptr<DecodingStrategy>> output_queue;
  size_t streamed_bytes = 0;  // Of the output that is being streamed.
  for (i64 started_count = 0, streamed_count = 0; streamed_count < request_count;) {
    for (i64 i = 0; i < std::ssize(active_requests) && started_count < request_count; ++i) {
      if (active_requests[i] == nullptr)
        active_requests[i] =
            output_queue.emplace_back(start_request(started_count++, i * decoding_settings_.num_beams)).get();
    }
    decoder_.run_decode_step();
    for (DecodingStrategy*& strategy : active_requests) {
      if (strategy != nullptr && !strategy->process_step()) strategy = nullptr;
    }
    // Only the oldest request streams. Later requests stay queued, even if they have finished.
    for (; !output_queue.empty(); output_queue.pop_front(), ++streamed_count) {
      const i64 prompt_index = streamed_count / count_requests_per_prompt(decoding_settings_);
      for (const SequenceOutput& output : output_queue.front()->get_outputs()) {
        on_text_delta({std::ssize(results), prompt_index, std::string_view(output.get_text()).substr(streamed_bytes)});
        streamed_bytes = output.get_finish_reason() ? 0 : output.get_text().size();
        if (output.get_finish_reason())
          results.push_back({prompt_index, output.get_text(), output.get_tokens(), *output.get_finish_reason()});
      }
      if (std::find(active_requests.begin(), active_requests.end(), output_queue.front().get()) !=
          active_requests.end())
        break;
    }
  }
  return results;
}

std::vector<GenerationResult> run_generation(const GenerateSettings& settings, const DeviceSettings& device_settings,
                                             const StreamCallback& on_text_delta) {
  const Model model = open_pretrained_model(settings.model);
  validate_generator_settings(settings.generator, model.config, std::ssize(settings.prompts));
  const auto tokenizer = load_model_tokenizer(model, settings.tokenizer);
  if (!tokenizer) throw_invalid_input("{} has no tokenizer; specify one with --tokenizer", model.name);
  Prompts prompts = encode_prompts(settings.prompts, *tokenizer, model.config);
  const Device device = open_device(device_settings);
  if (!device_settings.quiet) log_context_overflow(prompts, settings.generator, model.config);
  return Generator(device, model, tokenizer.get(), std::move(prompts), settings.generator).run(on_text_delta);
}

}  // namespace kiln
