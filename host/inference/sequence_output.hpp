#pragma once

#include <optional>

#include "tokenizer/tokenizer.hpp"

namespace kiln {

/// The conditions that end the generation of a sequence.
struct StopCriteria {
  i64 max_new_tokens = 256;
  std::vector<std::string> stop_strings;
  bool ignore_eos = false;
};

enum class FinishReason { length, eos, stop };

/// The output generated for one prompt, as tokens and as incrementally decoded text.
class SequenceOutput {
 public:
  /// Both arguments must outlive this object. If `tokenizer` is null, there is no text and only max_new_tokens applies.
  SequenceOutput(const StopCriteria& stop_criteria, const Tokenizer* tokenizer);

  void append_token(i32 token);

  /// Returns nullopt while the sequence is unfinished.
  [[nodiscard]] std::optional<FinishReason> get_finish_reason() const { return finish_reason_; }

  /// Excludes a final EOS token, but includes the tokens of a stop string.
  [[nodiscard]] const std::vector<i32>& get_tokens() const { return tokens_; }

  /// Returns valid, append-only UTF-8. Withholds trailing bytes that are an incomplete character or a prefix of a stop
  /// string.
  [[nodiscard]] const std::string& get_text() const { return text_; }

 private:
  /// Moves the first `byte_count` bytes of `pending_bytes_` to `text_`.
  void commit_text(size_t byte_count);

  const StopCriteria* stop_criteria_;
  const Tokenizer* tokenizer_;
  std::optional<FinishReason> finish_reason_;
  std::vector<i32> tokens_;
  std::string text_;
  std::string pending_bytes_;
};

}  // namespace kiln
