#pragma once

#include "inference/decoding_strategy.hpp"

namespace kiln {

struct GenerationResult {
  i64 prompt_index = 0;
  std::string text;
  std::vector<i32> tokens;
  FinishReason finish_reason = FinishReason::length;
};

/// Newly generated text of one output: complete UTF-8 characters, possibly none. Outputs are indexed from 0 and
/// streamed one after another in prompt order, each with at least one delta.
struct TextDelta {
  i64 output_index = 0;
  i64 prompt_index = 0;
  std::string_view text;
};

using StreamCallback = std::function<void(const TextDelta&)>;

struct GeneratorSettings {
  DecodingSettings decoding;
  i64 batch_size = 0;     // Maximum number of concurrent sequences. 0: a default for the device.
  i64 window_stride = 0;  // Tokens dropped when the context window is full. 0: a quarter of the window.
};

/// Tokenizes `texts`. An empty text is encoded as the BOS token.
std::vector<std::vector<i32>> encode_prompts(const std::vector<std::string>& texts, const Tokenizer& tokenizer,
                                             const ModelConfig& config);

/// Generates with continuous batching: when a sequence finishes, the next request reuses its slot.
class Generator {
 public:
  /// Every prompt must be non-empty. `tokenizer` may be null; otherwise it must outlive this object.
  Generator(const Device& device, const Model& model, const Tokenizer* tokenizer, std::vector<std::vector<i32>> prompts,
            const GeneratorSettings& settings);

  std::vector<GenerationResult> run(const StreamCallback& on_text_delta);

  [[nodiscard]] const Decoder& get_decoder() const { return decoder_; }

 private:
  std::unique_ptr<DecodingStrategy> start_request(i64 request_index, i64 first_slot);

  const Tokenizer* tokenizer_;
  std::vector<std::vector<i32>> prompts_;
  DecodingSettings decoding_settings_;
  Decoder decoder_;
};

struct GenerateSettings {
  std::string model;
  std::string tokenizer;
  std::vector<std::string> prompts;
  GeneratorSettings generator;
};

/// Opens the model and the device, and runs a Generator. An empty prompt starts from the BOS token.
std::vector<GenerationResult> run_generation(const GenerateSettings& settings, const DeviceSettings& device_settings,
                                             const StreamCallback& on_text_delta);

}  // namespace kiln
