#pragma once

#include <bitset>

#include "tokenizer/vocabulary.hpp"

namespace kiln {

/// Applies BPE merges to a pre-token. The pair with the minimum rank is merged first; ties go to the leftmost pair.
class MergeTable {
 public:
  /// Creates an empty table for up to `capacity` merges. `vocabulary` must outlive the table.
  MergeTable(const Vocabulary& vocabulary, size_t capacity);

  void add_merge(const Merge& merge);

  /// Writes at most one token per byte of `pretoken` to `output`, and returns the end pointer. Runs in linear time.
  i32* apply_merges(std::string_view pretoken, i32* output) const;

  /// If false, no token spans the bytes `left` and `right`, so the text on each side can be merged independently.
  [[nodiscard]] bool can_merge_across(unsigned char left, unsigned char right) const {
    return mergeable_byte_pairs_[left << 8 | right];
  }

 private:
  struct Symbol;

  template <class PairQueue>
  i32* apply_merges_with_queue(std::string_view pretoken, i32* output, Symbol* symbols, PairQueue& pairs) const;
  [[nodiscard]] size_t find_slot(i32 left, i32 right) const;
  i32* apply_merges_unwindowed(std::string_view pretoken, i32* output) const;
  [[nodiscard]] size_t get_token_length(i32 token) const { return vocabulary_.tokens[token].size(); }
  /// Returns whether BPE encodes the concatenated bytes of tokens `left` and `right` as exactly those two tokens.
  [[nodiscard]] bool is_valid_token_pair(i32 left, i32 right) const;

  const Vocabulary& vocabulary_;
  std::vector<u64> slots_;          // open-addressing hash table of packed (left, right, rank)
  std::vector<u32> byte_ranks_;     // direct lookup of the rank for byte pairs, the most frequent case
  std::vector<i32> merged_tokens_;  // indexed by rank
  std::bitset<size_t{kByteValueCount} * kByteValueCount> mergeable_byte_pairs_;
};

}  // namespace kiln
