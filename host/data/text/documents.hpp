// Processes the documents of text and JSON Lines files in parallel, streaming them with bounded memory.
#pragma once

#include <functional>

#include "data/data_files.hpp"
#include "tokenizer/tokenizer.hpp"

namespace kiln {

/// A non-empty document or part of a document.
struct TextSegment {
  std::string_view text;
  bool starts_document;
  bool in_loss;
};

/// A byte range of a text file, or a range of complete lines of a JSON Lines file.
struct Chunk {
  const fs::path* file;
  const DataSettings* settings;
  FileKind kind;
  i64 position;  // offset in the file: lines for JSON Lines, bytes for text
  std::string bytes;

  void for_each_segment(const std::function<void(const TextSegment&)>& visitor) const;
};

/// Called concurrently for multiple chunks. The callbacks that it returns are called sequentially in chunk order.
using ChunkProcessor = std::function<std::function<void()>(const Chunk&)>;

/// Returns an offset at which text can be split, like Tokenizer::find_last_split_point.
using SplitPointFinder = std::function<size_t(std::string_view)>;

constexpr double kProgressIntervalSeconds = 2;

/// Calls `process_chunk` on each chunk and logs progress with `progress_label`. Returns the decompressed byte count.
i64 process_chunks(const std::vector<fs::path>& files, const DataSettings& settings, std::string_view progress_label,
                   const SplitPointFinder& find_split_point, const ChunkProcessor& process_chunk);

struct TokenizationStats {
  i64 byte_count = 0, document_count = 0, token_count = 0;
};

using TokenSink = std::function<void(std::span<const i32> tokens, bool in_loss)>;

/// Passes the tokens of all documents to `sink` in order, separated by the EOS token.
TokenizationStats tokenize_files(const std::vector<fs::path>& files, const DataSettings& settings,
                                 const Tokenizer& tokenizer, const TokenSink& sink);

}  // namespace kiln
