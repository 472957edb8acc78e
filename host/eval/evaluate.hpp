#pragma once

#include <numbers>

#include "data/multiple_choice.hpp"
#include "data/token_dataset.hpp"
#include "runtime/device.hpp"
#include "runtime/model_files.hpp"

namespace kiln {

struct WindowSettings {
  i64 seq_len = 0;     // 0: the model's max_seq_len.
  i64 stride = 0;      // 0: equal to `seq_len`.
  i64 batch_size = 0;  // 0: a default for the device.
};

struct LanguageModelScore {
  double total_loss = 0;
  i64 token_count = 0;
  i64 byte_count = 0;  // Decoded size of the target tokens. 0 without a tokenizer.

  [[nodiscard]] double get_mean_loss() const { return total_loss / static_cast<double>(token_count); }
  [[nodiscard]] double get_bits_per_byte() const {
    return total_loss / std::numbers::ln2 / static_cast<double>(byte_count);
  }
};

/// Computes the loss of every token but the first exactly once, with a sliding window. Windows start `stride` tokens
/// apart, and each masks the targets that an earlier window covered.
LanguageModelScore evaluate_language_model(const Device& device, const Model& model, const TokenDataset& dataset,
                                           const Tokenizer* tokenizer, const WindowSettings& settings);

struct MultipleChoiceScore {
  i64 example_count = 0;
  i64 correct_by_mean_loss = 0;   // Predicting the ending with the minimum loss per token.
  i64 correct_by_total_loss = 0;  // Predicting the ending with the minimum total loss.
};

/// A tie selects the first ending. A context that does not fit in the window is truncated on the left.
MultipleChoiceScore evaluate_multiple_choice(const Device& device, const Model& model,
                                             const std::vector<MultipleChoiceExample>& examples,
                                             const WindowSettings& settings);

struct EvalSettings {
  std::string model;
  std::string tokenizer;
  std::vector<std::string> data_paths;
  DataSettings data_settings;
  WindowSettings window_settings;
  i64 max_tokens = 0;    // 0: no limit.
  i64 max_examples = 0;  // 0: no limit.
};

struct EvaluationResult {
  std::optional<LanguageModelScore> language_model;
  std::optional<MultipleChoiceScore> multiple_choice;
};

/// Evaluates the multiple-choice files in `settings.data_paths` by accuracy, and the other files as one token stream.
EvaluationResult run_evaluation(const EvalSettings& settings, const DeviceSettings& device_settings);

}  // namespace kiln
