// Reference BPE implementation and tokenizer helpers, used by the tests and the fuzzers.
#pragma once

#include <map>

#include "tokenizer/pretokenizer.hpp"
#include "tokenizer/tokenizer.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln::test {

/// Naive BPE encoder that applies one merge at a time, in quadratic time.
class ReferenceBpe {
 public:
  explicit ReferenceBpe(Vocabulary vocabulary) : vocabulary_(std::move(vocabulary)) {
    for (size_t rank = 0; rank < vocabulary_.merges.size(); ++rank) {
      ranks_[{vocabulary_.merges[rank].left, vocabulary_.merges[rank].right}] = rank;
    }
  }

  [[nodiscard]] std::vector<i32> encode(std::string_view text) const {
    std::vector<i32> all_tokens;
    for (size_t start = 0, end = 0; start < text.size(); start = end) {
      end = find_pretoken_end(text, start);
      std::vector<i32> tokens;
      for (const unsigned char byte : text.substr(start, end - start)) tokens.push_back(vocabulary_.byte_tokens[byte]);
      while (apply_best_merge(tokens)) {
      }
      all_tokens.insert(all_tokens.end(), tokens.begin(), tokens.end());
    }
    return all_tokens;
  }

 private:
  bool apply_best_merge(std::vector<i32>& tokens) const {
    std::pair<size_t, size_t> best{vocabulary_.merges.size(), 0};  // (merge rank, token index)
    for (size_t index = 0; index + 1 < tokens.size(); ++index) {
      const auto it = ranks_.find({tokens[index], tokens[index + 1]});
      if (it != ranks_.end()) best = std::min(best, {it->second, index});
    }
    const auto [rank, index] = best;
    if (rank == vocabulary_.merges.size()) return false;
    tokens[index] = vocabulary_.merges[rank].result;
    tokens.erase(tokens.begin() + static_cast<i64>(index) + 1);
    return true;
  }

  Vocabulary vocabulary_;
  std::map<std::pair<i32, i32>, size_t> ranks_;
};

inline std::string decode_tokens(const Tokenizer& tokenizer, std::span<const i32> tokens) {
  std::string text;
  for (const i32 token : tokens) text += tokenizer.decode(token);
  return text;
}

/// Encodes the text before and after `split_offset` separately and concatenates the token ids.
inline std::vector<i32> encode_split(const Tokenizer& tokenizer, std::string_view text, size_t split_offset) {
  std::vector<i32> tokens = tokenizer.encode(text.substr(0, split_offset));
  for (const i32 token : tokenizer.encode(text.substr(split_offset))) tokens.push_back(token);
  return tokens;
}

}  // namespace kiln::test
