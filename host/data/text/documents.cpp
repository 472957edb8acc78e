#include "data/text/documents.hpp"

#include <algorithm>
#include <utility>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "base/threads.hpp"
#include "data/text/decompressing_reader.hpp"
#include "data/text/records.hpp"

namespace kiln {
namespace {

constexpr size_t kChunkBytes = size_t{1} << 18;
constexpr size_t kMaxLineBytes = size_t{1} << 25;
constexpr size_t kMaxBatchBytes = size_t{1} << 23;
constexpr size_t kMaxBatchChunks = 1024;

/// Splits a sequence of files into chunks. The split points depend only on the content.
class ChunkReader {
 public:
  ChunkReader(const std::vector<fs::path>& files, const DataSettings& settings,
              const SplitPointFinder& find_split_point)
      : files_(files), settings_(settings), find_split_point_(find_split_point) {}

  /// Reads the next batch of chunks to process in parallel. Returns an empty batch after the last file.
  std::vector<Chunk> read_batch() {
    std::vector<Chunk> chunks;
    for (size_t batch_bytes = 0;
         file_index_ < files_.size() && batch_bytes < kMaxBatchBytes && chunks.size() < kMaxBatchChunks;) {
      batch_bytes += chunks.emplace_back(with_error_context(files_[file_index_].string(), [&] { return read_chunk(); }))
                         .bytes.size();
    }
    return chunks;
  }

  [[nodiscard]] i64 get_raw_bytes_read() const {
    return completed_file_bytes_ + (reader_ ? reader_->get_bytes_read() : 0);
  }

 private:
  void open_file() {
    reader_.emplace(files_[file_index_]).read_at_least(pending_, kDetectionPrefixBytes);
    kind_ = detect_file_kind(files_[file_index_], pending_, settings_.format);
    if (kind_ == FileKind::tokens) {
      throw_invalid_input(
          "the file is already tokenized; exclude it, or add --data-format text if it is text with a .bin extension");
    }
    pending_ = std::string(remove_byte_order_mark(pending_));
    position_ = 0;
  }

  /// Reads until `pending_` contains a split point and returns it. Returns 0 at end of file.
  size_t read_until_split_point() {
    for (size_t size = kChunkBytes; reader_->read_at_least(pending_, size); size *= 2) {
      const size_t split_point = kind_ == FileKind::text ? find_split_point_(pending_) : pending_.rfind('\n') + 1;
      if (split_point > 0) return split_point;
      if (size < kMaxLineBytes) continue;
      if (kind_ == FileKind::text)
        throw_invalid_input("the word at byte {} exceeds the limit of {}", position_, format_bytes(size));
      throw_invalid_input("line {} exceeds the limit of {}; split that document", position_ + 1, format_bytes(size));
    }
    return 0;
  }

  Chunk read_chunk() {
    if (!reader_) open_file();
    const size_t split_point = read_until_split_point();
    Chunk chunk{&files_[file_index_], &settings_, kind_, position_,
                pending_.substr(0, split_point > 0 ? split_point : pending_.size())};
    pending_.erase(0, chunk.bytes.size());
    position_ +=
        kind_ == FileKind::text ? std::ssize(chunk.bytes) : std::count(chunk.bytes.begin(), chunk.bytes.end(), '\n');
    if (split_point == 0) {
      completed_file_bytes_ += reader_->get_bytes_read();
      reader_.reset();
      ++file_index_;
    }
    return chunk;
  }

  const std::vector<fs::path>& files_;
  const DataSettings& settings_;
  const SplitPointFinder& find_split_point_;
  size_t file_index_ = 0;
  std::optional<DecompressingReader> reader_;
  FileKind kind_ = FileKind::text;
  std::string pending_;
  i64 position_ = 0;
  i64 completed_file_bytes_ = 0;
};

/// Returns the total size in bytes, or 0 if any file is not a regular file (a pipe, for example).
i64 sum_file_sizes(const std::vector<fs::path>& files) {
  i64 total_bytes = 0;
  for (const fs::path& file : files) {
    if (!fs::is_regular_file(file)) return 0;
    total_bytes += static_cast<i64>(fs::file_size(file));
  }
  return total_bytes;
}

/// The tokens of one chunk, with an EOS token before each document.
struct EncodedChunk {
  std::vector<i32> tokens;
  std::vector<std::pair<size_t, size_t>> prompt_ranges;  // [begin, end) indices into `tokens`
  i64 document_count = 0;
};

/// Encodes `text` incrementally, because a JSON line can be much longer than kChunkBytes.
void append_tokens(std::string_view text, const Tokenizer& tokenizer, std::vector<i32>& output_tokens) {
  while (!text.empty()) {
    const size_t split_point =
        text.size() > 2 * kChunkBytes ? tokenizer.find_last_split_point(text.substr(0, kChunkBytes)) : 0;
    const std::string_view prefix = split_point > 0 ? text.substr(0, split_point) : text;
    const std::vector<i32> tokens = tokenizer.encode(prefix);
    output_tokens.insert(output_tokens.end(), tokens.begin(), tokens.end());
    text.remove_prefix(prefix.size());
  }
}

EncodedChunk encode_chunk(const Chunk& chunk, const Tokenizer& tokenizer) {
  EncodedChunk encoded;
  std::vector<i32>& output_tokens = encoded.tokens;
  output_tokens.reserve(chunk.bytes.size() + 1);
  chunk.for_each_segment([&](const TextSegment& segment) {
    if (segment.starts_document) {
      output_tokens.push_back(tokenizer.get_eos_id());
      ++encoded.document_count;
    }
    const size_t start = output_tokens.size();
    append_tokens(segment.text, tokenizer, output_tokens);
    if (!segment.in_loss) encoded.prompt_ranges.emplace_back(start, output_tokens.size());
  });
  return encoded;
}

}  // namespace

void Chunk::for_each_segment(const std::function<void(const TextSegment&)>& visitor) const {
  if (kind == FileKind::text) {
    if (!bytes.empty()) visitor({bytes, position == 0, true});
    return;
  }
  std::string_view remaining = bytes;
  for (i64 line_number = position + 1; !remaining.empty(); ++line_number) {
    const std::string_view line = remaining.substr(0, remaining.find('\n'));
    remaining.remove_prefix(std::min(line.size() + 1, remaining.size()));
    if (is_blank(line)) continue;
    const Record record = with_error_context(fmt::format("{}: line {}", file->native(), line_number),
                                             [&] { return parse_record(line, *settings); });
    if (!record.prompt.empty()) visitor({record.prompt, true, false});
    if (!record.text.empty()) visitor({record.text, record.prompt.empty(), true});
  }
}

i64 process_chunks(const std::vector<fs::path>& files, const DataSettings& settings, std::string_view progress_label,
                   const SplitPointFinder& find_split_point, const ChunkProcessor& process_chunk) {
  const i64 total_bytes = sum_file_sizes(files);
  ChunkReader reader(files, settings, find_split_point);
  Stopwatch progress_timer;
  i64 byte_count = 0;
  std::vector<Chunk> chunks = reader.read_batch();
  std::vector<std::function<void()>> pending_callbacks;
  while (!chunks.empty() || !pending_callbacks.empty()) {
    // Job 0 runs the previous batch's callbacks, job 1 reads the next batch, and the others process this batch.
    std::vector<Chunk> next_chunks;
    std::vector<std::function<void()>> callbacks(chunks.size());
    parallel_for(2 + chunks.size(), [&](size_t job_index) {
      if (job_index == 0) {
        for (std::function<void()>& callback : pending_callbacks) std::exchange(callback, {})();
      } else if (job_index == 1) {
        next_chunks = reader.read_batch();
      } else {
        callbacks[job_index - 2] = process_chunk(chunks[job_index - 2]);
      }
    });
    for (const Chunk& chunk : chunks) byte_count += std::ssize(chunk.bytes);
    chunks = std::move(next_chunks);
    pending_callbacks = std::move(callbacks);
    if (progress_timer.get_elapsed_seconds() > kProgressIntervalSeconds) {
      progress_timer.restart();
      log_info("{}: {}{}", progress_label, format_bytes(reader.get_raw_bytes_read()),
               total_bytes > 0 ? " of " + format_bytes(total_bytes) : "");
    }
  }
  return byte_count;
}

TokenizationStats tokenize_files(const std::vector<fs::path>& files, const DataSettings& settings,
                                 const Tokenizer& tokenizer, const TokenSink& sink) {
  TokenizationStats stats;
  const auto emit_chunk = [&](const EncodedChunk& encoded) {
    // Skip the EOS before the first document.
    size_t emitted_count = stats.document_count == 0 && encoded.document_count > 0 ? 1 : 0;
    stats.document_count += encoded.document_count;
    stats.token_count += static_cast<i64>(encoded.tokens.size() - emitted_count);
    const auto emit_until = [&](size_t end, bool in_loss) {
      sink(std::span(encoded.tokens).subspan(emitted_count, end - emitted_count), in_loss);
      emitted_count = end;
    };
    for (const auto& [prompt_begin, prompt_end] : encoded.prompt_ranges) {
      emit_until(prompt_begin, true);
      emit_until(prompt_end, false);
    }
    emit_until(encoded.tokens.size(), true);
  };
  stats.byte_count = process_chunks(
      files, settings, "tokenizing", [&](std::string_view text) { return tokenizer.find_last_split_point(text); },
      [&](const Chunk& chunk) {
        return [&emit_chunk, encoded = encode_chunk(chunk, tokenizer)] { emit_chunk(encoded); };
      });
  return stats;
}

}  // namespace kiln
