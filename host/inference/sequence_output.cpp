#include "inference/sequence_output.hpp"

#include <bit>

#include "base/json.hpp"

namespace kiln {
namespace {

/// Returns the length of `bytes`, excluding an incomplete UTF-8 sequence at its end.
size_t get_complete_utf8_length(std::string_view bytes) {
  for (size_t suffix_length = 1; suffix_length <= std::min<size_t>(bytes.size(), 3); ++suffix_length) {
    const size_t leading_ones = std::countl_one(static_cast<unsigned char>(bytes[bytes.size() - suffix_length]));
    // The leading ones of a lead byte give the sequence length. A continuation byte has exactly one.
    if (leading_ones != 1) return leading_ones > suffix_length ? bytes.size() - suffix_length : bytes.size();
  }
  return bytes.size();
}

/// Returns the offset of the longest suffix of `bytes` that is a prefix of `stop_string`.
size_t find_partial_stop_offset(std::string_view bytes, std::string_view stop_string) {
  size_t offset = 0;
  while (!stop_string.starts_with(bytes.substr(offset))) ++offset;
  return offset;
}

}  // namespace

SequenceOutput::SequenceOutput(const StopCriteria& stop_criteria, const Tokenizer* tokenizer)
    : stop_criteria_(&stop_criteria), tokenizer_(tokenizer) {
  if (stop_criteria.max_new_tokens == 0) finish_reason_ = FinishReason::length;
}

void SequenceOutput::append_token(i32 token) {
  if (tokenizer_ != nullptr && token == tokenizer_->get_eos_id() && !stop_criteria_->ignore_eos) {
    finish_reason_ = FinishReason::eos;
    return commit_text(pending_bytes_.size());
  }
  tokens_.push_back(token);
  if (tokenizer_ != nullptr) pending_bytes_ += tokenizer_->decode(token);

  size_t stop_offset = std::string::npos;
  size_t safe_length = pending_bytes_.size();
  for (const std::string& stop_string : stop_criteria_->stop_strings) {
    stop_offset = std::min(stop_offset, pending_bytes_.find(stop_string));
    safe_length = std::min(safe_length, find_partial_stop_offset(pending_bytes_, stop_string));
  }
  if (stop_offset != std::string::npos) {
    finish_reason_ = FinishReason::stop;
    commit_text(stop_offset);
  } else if (std::ssize(tokens_) == stop_criteria_->max_new_tokens) {
    finish_reason_ = FinishReason::length;
    commit_text(pending_bytes_.size());
  } else {
    commit_text(get_complete_utf8_length(std::string_view(pending_bytes_).substr(0, safe_length)));
  }
}

void SequenceOutput::commit_text(size_t byte_count) {
  // The JSON round trip replaces invalid UTF-8 with U+FFFD.
  text_ += Json::parse(serialize_json(pending_bytes_.substr(0, byte_count))).get<std::string>();
  pending_bytes_.erase(0, byte_count);
}

}  // namespace kiln
