#include "tokenizer/bpe.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "tokenizer/merges.hpp"
#include "tokenizer/pretokenizer.hpp"

namespace kiln {
namespace {

/// The bytes of a pre-token of up to kMaxBytes bytes, with its length in the last byte.
struct WordKey {
  static constexpr size_t kMaxBytes = 15;

  u64 low, high;
};

/// A per-thread, 2-way set-associative cache from short pre-tokens to token ids. Most pre-tokens in real text repeat.
class WordCache {
 public:
  static constexpr size_t kMaxTokensPerWord = 6;

  /// Returns the calling thread's cache, cleared if it was last used with a different `tokenizer_id`.
  static WordCache& get_thread_local(u32 tokenizer_id) {
    thread_local WordCache cache;
    if (std::exchange(cache.tokenizer_id_, tokenizer_id) != tokenizer_id)
      cache.sets_.assign(size_t{1} << kSetIndexBits, {});
    return cache;
  }

  void prefetch(WordKey key) { __builtin_prefetch(&get_set(key)); }

  /// Returns null on a miss. Otherwise writes kMaxTokensPerWord values to `output` and returns the valid end.
  i32* lookup(WordKey key, i32* output) {
    const CacheSet& cache_set = get_set(key);
    const Entry& entry = cache_set.entries[cache_set.entries[1].matches_key(key) ? 1 : 0];
    if (!entry.matches_key(key)) return nullptr;
    const std::array<u64, 2> packed = entry.tokens;
#pragma GCC unroll 6
    for (size_t i = 0; i < kMaxTokensPerWord; ++i)
      output[i] = static_cast<i32>((packed[i / 3] >> (i % 3 * kTokenBits)) % kMaxVocabSize);
    return output + (entry.key.high >> kCountShift);
  }

  void insert(WordKey key, std::span<const i32> tokens) {
    if (tokens.size() > kMaxTokensPerWord) return;
    Entry entry{{key.low, key.high | tokens.size() << kCountShift}};
    for (size_t i = 0; i < tokens.size(); ++i)
      entry.tokens[i / 3] |= static_cast<u64>(tokens[i]) << (i % 3 * kTokenBits);
    CacheSet& cache_set = get_set(key);
    cache_set.entries = {entry, cache_set.entries[0]};
  }

 private:
  static constexpr int kSetIndexBits = 15;
  static constexpr int kCountShift = 60;

  struct Entry {
    WordKey key;  // the bits from kCountShift up store the token count
    std::array<u64, 2> tokens;

    [[nodiscard]] bool matches_key(WordKey other) const {
      return ((key.low ^ other.low) | (key.high ^ other.high) << (64 - kCountShift)) == 0;
    }
  };

  struct alignas(64) CacheSet {
    std::array<Entry, 2> entries;
  };

  CacheSet& get_set(WordKey key) {
    return sets_[(key.low * 0x9e3779b97f4a7c15 + key.high * 0xc2b2ae3d27d4eb4f) >> (64 - kSetIndexBits)];
  }

  u32 tokenizer_id_ = 0;
  std::vector<CacheSet> sets_;
};

/// Encodes one text on one thread.
class Encoder {
 public:
  Encoder(const Vocabulary& vocabulary, const MergeTable& merges, WordCache& cache, std::string_view text)
      : byte_tokens_(vocabulary.byte_tokens.data()), merges_(merges), cache_(cache), text_(text) {}

  /// Returns the end of the written tokens. `output` must have capacity text.size() + WordCache::kMaxTokensPerWord.
  i32* encode(i32* output) const {
    // Pre-tokenize a batch before encoding it, so that the prefetches of its cache entries overlap with other work.
    constexpr size_t kPrefetchBatchSize = 32;
    std::array<size_t, kPrefetchBatchSize + 1> starts{};
    std::array<WordKey, kPrefetchBatchSize> keys{};
    for (size_t count = 0; starts[0] < text_.size(); starts[0] = starts[count]) {
      for (count = 0; count < kPrefetchBatchSize && starts[count] < text_.size(); ++count) {
        starts[count + 1] = find_pretoken_end(text_, starts[count]);
        keys[count] = make_key(starts[count], starts[count + 1]);
        cache_.prefetch(keys[count]);
      }
      for (size_t i = 0; i < count; ++i) {
        output = get_or_compute(keys[i], starts[i + 1] - starts[i], output,
                                [&] { return merge_pretoken(starts[i], starts[i + 1], output); });
      }
    }
    return output;
  }

 private:
  [[nodiscard]] WordKey make_key(size_t start, size_t end) const {
    static constexpr auto kMasks = [] {
      std::array<WordKey, WordKey::kMaxBytes + 1> masks{};
      for (size_t size = 1; size < masks.size(); ++size) {
        masks[size] = {masks[size - 1].low << 8 | 0xff, masks[size - 1].high << 8 | masks[size - 1].low >> 56};
      }
      return masks;
    }();
    const size_t size = std::min(end - start, WordKey::kMaxBytes);
    WordKey bytes{};
    if (start + sizeof bytes <= text_.size()) {
      std::memcpy(&bytes, text_.data() + start, sizeof bytes);
    } else {
      bytes = read_value<WordKey>(text_, start);
    }
    return {bytes.low & kMasks[size].low, (bytes.high & kMasks[size].high) | size << 56};
  }

  template <class Compute>
  i32* get_or_compute(WordKey key, size_t size, i32* output, const Compute& compute) const {
    if (size > WordKey::kMaxBytes) return compute();
    if (i32* const end = cache_.lookup(key, output)) return end;
    i32* const end = compute();
    cache_.insert(key, {output, end});
    return end;
  }

  /// Splits a pre-token at byte pairs that no merge spans, and encodes each substring through the cache. In scripts
  /// without spaces, long pre-tokens rarely repeat but these substrings do.
  [[gnu::noinline]] i32* merge_pretoken(size_t start, size_t pretoken_end, i32* output) const {
    const size_t size = pretoken_end - start;
    for (size_t end = start; start < pretoken_end; start = end) {
      ++end;
      while (end < pretoken_end && merges_.can_merge_across(text_[end - 1], text_[end])) ++end;
      if (end == start + 1) {
        *output++ = byte_tokens_[static_cast<unsigned char>(text_[start])];
      } else if (end - start == size) {
        output = merges_.apply_merges(text_.substr(start, size), output);
      } else {
        output = get_or_compute(make_key(start, end), end - start, output,
                                [&] { return merges_.apply_merges(text_.substr(start, end - start), output); });
      }
    }
    return output;
  }

  const i32* byte_tokens_;
  const MergeTable& merges_;
  WordCache& cache_;
  std::string_view text_;
};

class BpeTokenizer final : public Tokenizer {
 public:
  BpeTokenizer(std::string name, Vocabulary vocabulary)
      : name_(std::move(name)), vocabulary_(std::move(vocabulary)), merges_(vocabulary_, vocabulary_.merges.size()) {
    static std::atomic<u32> instance_count = 0;
    instance_id_ = ++instance_count;
    for (const Merge& merge : vocabulary_.merges) merges_.add_merge(merge);
  }

  [[nodiscard]] std::string get_name() const override { return name_; }
  [[nodiscard]] i64 get_vocab_size() const override { return std::ssize(vocabulary_.tokens); }
  [[nodiscard]] i32 get_eos_id() const override { return vocabulary_.eos_id; }
  [[nodiscard]] i32 get_bos_id() const override { return get_eos_id(); }

  [[nodiscard]] std::string get_fingerprint() const override {
    return compute_hash(fmt::format("{}{}{}", to_byte_view(std::span(vocabulary_.byte_tokens.data(), kByteValueCount)),
                                    to_byte_view(std::span(vocabulary_.merges)), get_eos_id()));
  }

  [[nodiscard]] std::vector<i32> encode(std::string_view text) const override {
    std::vector<i32> tokens(text.size() + WordCache::kMaxTokensPerWord);
    tokens.resize(Encoder(vocabulary_, merges_, WordCache::get_thread_local(instance_id_), text).encode(tokens.data()) -
                  tokens.data());
    return tokens;
  }

  [[nodiscard]] size_t find_last_split_point(std::string_view text) const override {
    const size_t split_point = find_last_pretoken_boundary(text);
    return split_point > 0 ? split_point : find_split_within_pretoken(text);
  }

  [[nodiscard]] std::string decode(i32 token) const override {
    return token >= 0 && token < get_vocab_size() ? vocabulary_.tokens[token] : "";
  }

  void save(const fs::path& directory) const override { write_vocabulary(vocabulary_, directory); }

 private:
  /// For a very long pre-token, returns a token boundary more than kMarginBytes before the end of `text`, which
  /// subsequent text cannot move. Returns 0 if there is none.
  [[nodiscard]] size_t find_split_within_pretoken(std::string_view text) const {
    constexpr size_t kMarginBytes = size_t{1} << 15;
    if (text.size() < 4 * kMarginBytes) return 0;
    text = text.substr(0, find_character_start(text, text.size() - 4));
    const size_t min_split_point = text.size() - 2 * kMarginBytes;
    if (find_pretoken_end(text, find_character_start(text, min_split_point - kMarginBytes)) != text.size()) return 0;
    std::vector<i32> tokens = encode(text);
    for (size_t split_point = text.size(); split_point > min_split_point; tokens.pop_back()) {
      if (split_point + kMarginBytes < text.size() && find_character_start(text, split_point) == split_point)
        return split_point;
      split_point -= vocabulary_.tokens[tokens.back()].size();
    }
    return 0;
  }

  std::string name_;
  Vocabulary vocabulary_;
  MergeTable merges_;
  u32 instance_id_;
};

}  // namespace

std::shared_ptr<const Tokenizer> make_bpe_tokenizer(std::string name, Vocabulary vocabulary) {
  if (vocabulary.eos_id < 0) {
    throw_invalid_input("the tokenizer {} has no {} token; set eos_token in tokenizer_config.json", name,
                        kDefaultEosToken);
  }
  return std::make_shared<BpeTokenizer>(std::move(name), std::move(vocabulary));
}

}  // namespace kiln
