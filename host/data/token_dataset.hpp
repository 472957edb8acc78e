#pragma once

#include <memory>

#include "data/shard.hpp"

namespace kiln {

/// The tokens of several files concatenated into one sequence. Files are memory-mapped; copies reuse the mappings.
class TokenDataset {
 public:
  /// Reading a token id >= `vocab_size` throws.
  explicit TokenDataset(i64 vocab_size) : vocab_size_(vocab_size) {}

  /// Loads text, JSON Lines or token shards from `paths` (files, directories or glob patterns). Text requires a
  /// `tokenizer`, and its tokens are cached.
  static TokenDataset load(const std::vector<std::string>& paths, const Tokenizer* tokenizer, i64 vocab_size,
                           const DataSettings& settings = {});

  /// Appends `text` as one document, preceded by the EOS token unless the dataset is empty.
  void add_text(std::string name, std::string_view text, const Tokenizer& tokenizer);

  [[nodiscard]] i64 size() const { return size_; }
  [[nodiscard]] TokenDataset slice(i64 start_index, i64 count) const;

  void read_tokens(i64 start_index, std::span<i32> tokens) const;

  /// Like `read_tokens`, but writes kIgnoreIndex for each prompt token.
  void read_targets(i64 start_index, std::span<i32> targets) const;

  /// Returns the number of tokens included in the loss: all except the first token and prompt tokens.
  [[nodiscard]] i64 count_loss_tokens() const;

  /// Returns a hash of the tokens that is independent of file names and paths. Above 1 GiB in total, only samples of
  /// the ids are hashed, together with the content hash of each shard that kiln wrote.
  [[nodiscard]] std::string compute_fingerprint() const;

 private:
  class Loader;

  /// A contiguous range of tokens, backed by a mapped file or by a vector.
  struct Segment {
    std::string name;
    Shard shard;
    i64 start_index;  // in the unsliced dataset
    std::shared_ptr<const MappedFile> file;
    std::shared_ptr<const std::vector<i32>> tokens;  // owns the ids if `file` is null
  };

  void add_segment(std::string name, Shard shard, std::shared_ptr<const MappedFile> file);
  void add_tokens(std::string name, std::vector<i32> tokens);
  void append_separator(const Tokenizer& tokenizer);
  void check_tokenizers(const Tokenizer* tokenizer) const;
  void validate_token_ids() const;

  /// Calls visitor(segment, offset in the segment, offset from `start_index`, token count) for each segment that
  /// overlaps [start_index, start_index + count).
  template <class Visitor>
  void for_each_segment(i64 start_index, i64 count, const Visitor& visitor) const;

  i64 vocab_size_;
  // Error hint for an id >= vocab_size_.
  std::string invalid_id_hint_ = "it may have been produced by a different tokenizer";
  std::vector<Segment> segments_;
  i64 slice_offset_ = 0;
  i64 size_ = 0;
};

}  // namespace kiln
