// Token shards: llm.c's format, and the headerless files of nanoGPT and llm.cs.
#pragma once

#include <deque>

#include "data/data_settings.hpp"
#include "tokenizer/tokenizer.hpp"

namespace kiln {

constexpr i64 kMaxShardTokens = (i64{1} << 31) - 1;

/// A parsed shard. The string views point into the file.
struct Shard {
  std::string_view ids;
  i64 token_bytes = 1;
  bool has_header = false;
  std::string_view prompt_mask;  // one bit per token, set for prompt tokens; empty if there are none

  // Set only for shards written by kiln.
  std::string_view content_hash, tokenizer_fingerprint;
  std::string tokenizer_name;

  [[nodiscard]] i64 size() const { return std::ssize(ids) / token_bytes; }
  [[nodiscard]] bool is_in_loss(i64 token_index) const {
    return prompt_mask.empty() || (prompt_mask[token_index / 8] >> token_index % 8 & 1) == 0;
  }

  void read_tokens(i64 start_index, std::span<i32> tokens) const;
};

bool has_shard_header(std::string_view file);

/// Returns whether `file` was written by ShardWriter.
bool is_kiln_shard(std::string_view file);

/// For a headerless file, the bytes per token come from `format` if it specifies them, or are inferred from the ids.
Shard parse_shard(std::string_view file, DataFormat format = DataFormat::automatic);

/// Writes a token stream as llm.c shards. Shards are temporary files until `finish` renames them.
class ShardWriter {
 public:
  /// A single shard is written to `path`. Multiple shards get a numeric suffix before the extension.
  ShardWriter(fs::path path, const Tokenizer& tokenizer, std::string tokenizer_name,
              i64 max_shard_tokens = kMaxShardTokens);

  void write(std::span<const i32> tokens, bool in_loss);

  /// Deletes the files in `list_shard_files(path)`, renames the new shards, and returns their paths.
  std::vector<fs::path> finish();

 private:
  void begin_shard();
  void flush();
  void end_shard();

  fs::path path_;
  std::string tokenizer_fingerprint_, tokenizer_name_;
  i64 token_bytes_, max_shard_tokens_;
  std::deque<TemporaryPath> temporary_files_;

  // State of the current shard.
  std::optional<OutputFile> file_;
  i64 token_count_ = 0;
  std::string buffer_, content_hash_, prompt_mask_;
};

/// Returns the existing files that have the names ShardWriter uses for `path`.
std::vector<fs::path> list_shard_files(const fs::path& path);

}  // namespace kiln
