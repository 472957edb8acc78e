#include "data/text/bpe_trainer.hpp"

#include <algorithm>
#include <queue>
#include <unordered_map>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "data/text/documents.hpp"
#include "tokenizer/pretokenizer.hpp"

namespace kiln {
namespace {

/// Longer pre-tokens are split into words of this size, which also limits the length of a token.
constexpr size_t kMaxWordBytes = 128;

/// Limit on the estimated size of WordCounter. Each distinct word counts as its length plus kWordOverheadBytes.
constexpr size_t kMaxCounterBytes = size_t{12} << 20;
constexpr size_t kWordOverheadBytes = 8;

using WordCounts = std::vector<std::pair<std::string, i64>>;

WordCounts count_words(const Chunk& chunk) {
  std::unordered_map<std::string, i64> counts;
  chunk.for_each_segment([&](const TextSegment& segment) {
    for (size_t start = 0, end = 0; start < segment.text.size(); start = end) {
      end = find_pretoken_end(segment.text, start);
      for (size_t word_start = start; word_start < end; word_start += kMaxWordBytes) {
        ++counts[std::string(segment.text.substr(word_start, std::min(kMaxWordBytes, end - word_start)))];
      }
    }
  });
  return {counts.begin(), counts.end()};
}

/// Word frequencies of a dataset. Above kMaxCounterBytes, the rarest words are evicted down to half of that size.
class WordCounter {
 public:
  void add_counts(const WordCounts& counts) {
    for (const auto& [word_index, count] : counts) {
      if ((counts_[word_index] += count) == count) estimated_bytes_ += word_index.size() + kWordOverheadBytes;
    }
    if (estimated_bytes_ > kMaxCounterBytes) evict_rare_words();
  }

  [[nodiscard]] const std::unordered_map<std::string, i64>& get_counts() const { return counts_; }

 private:
  void evict_rare_words() {
    std::vector<std::pair<i64, decltype(counts_)::iterator>> words;
    words.reserve(counts_.size());
    for (auto word = counts_.begin(); word != counts_.end(); ++word) words.emplace_back(word->second, word);
    std::ranges::stable_sort(words, [](const auto& a, const auto& b) { return a.first < b.first; });
    for (auto word = words.begin(); estimated_bytes_ > kMaxCounterBytes / 2; ++word) {
      estimated_bytes_ -= word->second->first.size() + kWordOverheadBytes;
      counts_.erase(word->second);
    }
  }

  std::unordered_map<std::string, i64> counts_;
  size_t estimated_bytes_ = 0;
};

/// Stores each word as tokens, and maintains the count of every adjacent token pair and the words that contain it.
class PairCounter {
 public:
  explicit PairCounter(const WordCounter& word_counter) {
    for (const auto& [text, count] : word_counter.get_counts()) {
      const auto word_index = static_cast<u32>(words_.size());
      words_.push_back({count, static_cast<u32>(symbols_.size()), static_cast<u32>(text.size())});
      for (const unsigned char byte : text) symbols_.push_back(byte);
      const std::span<const i32> tokens = get_tokens(words_.back());
      for (size_t i = 1; i < tokens.size(); ++i) add_pair(tokens[i - 1], tokens[i], word_index);
    }
    enqueue_new_pairs();
  }

  /// Merges the most frequent pair into the token `result`; ties go to the smallest pair key. Returns nullopt if every
  /// word is a single token.
  std::optional<Merge> merge_most_frequent_pair(i32 result) {
    // A pair's count only decreases after it is enqueued, so a stale entry can be updated lazily when it is popped.
    while (!queue_.empty()) {
      const auto [queued_count, inverted_key] = queue_.top();
      queue_.pop();
      const u64 key = ~inverted_key;
      const auto pair = pairs_.find(key);
      if (pair == pairs_.end()) continue;
      if (pair->second.count != queued_count) {
        queue_.emplace(pair->second.count, inverted_key);
        continue;
      }
      const Merge merge{static_cast<i32>(key >> 32), static_cast<i32>(key), result};
      const std::vector<u32> word_indices = std::move(pair->second.word_indices);
      for (const u32 word_index : word_indices) merge_in_word(merge, word_index);
      enqueue_new_pairs();
      return merge;
    }
    return std::nullopt;
  }

 private:
  struct Word {
    i64 count;
    u32 offset, size;  // range in `symbols_`
  };

  struct PairStats {
    i64 count = 0;
    std::vector<u32> word_indices;  // the words that contain the pair; may include stale entries
  };

  static u64 make_pair_key(i32 left, i32 right) { return static_cast<u64>(left) << 32 | right; }
  std::span<i32> get_tokens(const Word& word) { return std::span(symbols_).subspan(word.offset, word.size); }

  void add_pair(i32 left, i32 right, u32 word_index) {
    PairStats& pair = pairs_[make_pair_key(left, right)];
    if (pair.count == 0) new_pairs_.push_back(make_pair_key(left, right));
    pair.count += words_[word_index].count;
    if (pair.word_indices.empty() || pair.word_indices.back() != word_index) pair.word_indices.push_back(word_index);
  }

  void remove_pair(i32 left, i32 right, u32 word_index) {
    const auto pair = pairs_.find(make_pair_key(left, right));
    if ((pair->second.count -= words_[word_index].count) == 0) pairs_.erase(pair);
  }

  void merge_in_word(const Merge& merge, u32 word_index) {
    const std::span<i32> tokens = get_tokens(words_[word_index]);
    u32 output_count = 0;
    for (size_t i = 0; i < tokens.size(); ++i, ++output_count) {
      if (i + 1 == tokens.size() || tokens[i] != merge.left || tokens[i + 1] != merge.right) {
        tokens[output_count] = tokens[i];
        continue;
      }
      remove_pair(merge.left, merge.right, word_index);
      if (output_count > 0) {
        remove_pair(tokens[output_count - 1], merge.left, word_index);
        add_pair(tokens[output_count - 1], merge.result, word_index);
      }
      if (++i + 1 < tokens.size()) {
        remove_pair(merge.right, tokens[i + 1], word_index);
        add_pair(merge.result, tokens[i + 1], word_index);
      }
      tokens[output_count] = merge.result;
    }
    words_[word_index].size = output_count;
  }

  void enqueue_new_pairs() {
    std::ranges::sort(new_pairs_);
    new_pairs_.erase(std::unique(new_pairs_.begin(), new_pairs_.end()), new_pairs_.end());
    for (const u64 key : new_pairs_) {
      if (const auto pair = pairs_.find(key); pair != pairs_.end()) queue_.emplace(pair->second.count, ~key);
    }
    new_pairs_.clear();
  }

  std::vector<Word> words_;
  std::vector<i32> symbols_;
  std::unordered_map<u64, PairStats> pairs_;
  std::vector<u64> new_pairs_;
  std::priority_queue<std::pair<i64, u64>> queue_;  // max-heap of (count, ~key)
};

WordCounter count_dataset_words(const std::vector<fs::path>& files, const DataSettings& settings) {
  WordCounter word_counter;
  const auto find_split_point = [](std::string_view text) {
    const size_t split_point = find_last_pretoken_boundary(text);
    return split_point > 0 ? split_point : find_character_start(text, text.size() - 4);
  };
  process_chunks(files, settings, "counting words", find_split_point, [&](const Chunk& chunk) {
    return [&word_counter, counts = count_words(chunk)] { word_counter.add_counts(counts); };
  });
  return word_counter;
}

}  // namespace

Vocabulary train_bpe_vocabulary(const std::vector<fs::path>& files, const DataSettings& settings, i64 vocab_size) {
  PairCounter pair_counter(count_dataset_words(files, settings));
  Vocabulary vocabulary = Vocabulary::make_byte_vocabulary();
  Stopwatch progress_timer;
  for (i32 token = kByteValueCount; token + 1 < vocab_size; ++token) {
    const std::optional<Merge> merge = pair_counter.merge_most_frequent_pair(token);
    if (!merge)
      throw_invalid_input("the text supports a vocabulary of only {} tokens; add text or reduce --vocab-size",
                          token + 1);
    vocabulary.merges.push_back(*merge);
    vocabulary.tokens.push_back(vocabulary.tokens[merge->left] + vocabulary.tokens[merge->right]);
    if (progress_timer.get_elapsed_seconds() > kProgressIntervalSeconds) {
      progress_timer.restart();
      log_info("merging: {} of {} tokens", token, vocab_size);
    }
  }
  vocabulary.eos_id = static_cast<i32>(vocabulary.tokens.size());
  vocabulary.special_tokens[vocabulary.eos_id] = vocabulary.tokens.emplace_back(kDefaultEosToken);
  return vocabulary;
}

}  // namespace kiln
