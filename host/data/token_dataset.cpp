#include "data/token_dataset.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "data/shard_cache.hpp"
#include "data/text/decompressing_reader.hpp"
#include "data/text/documents.hpp"
#include "ops/layers/loss.hpp"

namespace kiln {
namespace {

/// Number of leading token ids validated at load time. The rest are validated when read, to keep startup fast.
constexpr i64 kMaxPrevalidatedTokens = i64{1} << 27;

/// A process can map only about 65,000 files, so more text files than this are concatenated in the token cache.
constexpr size_t kMaxMappedTextFiles = 1000;

constexpr size_t kBlockBytes = size_t{1} << 22;

struct DataFile {
  fs::path path;
  FileKind kind;
  bool is_compressed;
  std::string fingerprint;
};

DataFile inspect_data_file(const fs::path& path, DataFormat format) {
  return with_error_context(path.string(), [&] {
    if (!fs::is_regular_file(path))
      throw_invalid_input("not a regular file; use `kiln tokenize` to convert a pipe to a shard");
    DecompressingReader input(path);
    std::string prefix;
    input.read_at_least(prefix, kDetectionPrefixBytes);
    // Hashing the prefix distinguishes two small files written within the same timestamp tick.
    return DataFile{path, detect_file_kind(path, prefix, format), input.is_compressed(),
                    get_file_fingerprint(path) + compute_hash(prefix)};
  });
}

void decompress_file(const fs::path& source, const fs::path& destination) {
  DecompressingReader input(source);
  OutputFile output(destination);
  std::string block;
  for (bool has_more = true; has_more; block.clear()) {
    has_more = input.read_at_least(block, kBlockBytes);
    output.write(block);
  }
  output.sync();
}

}  // namespace

/// Converts data files to segments and appends them to a dataset.
class TokenDataset::Loader {
 public:
  Loader(TokenDataset& dataset, const Tokenizer* tokenizer, const DataSettings& settings)
      : dataset_(dataset), tokenizer_(tokenizer), settings_(settings) {}

  void add_shard(const DataFile& file) {
    with_error_context(file.path.string(), [&] {
      const auto decompress_shard = [&](const fs::path& directory) {
        decompress_file(file.path, directory / "tokens.bin");
      };
      const auto mapped_file = file.is_compressed ? get_or_create_cached_shards(fs::absolute(file.path).string(),
                                                                                file.fingerprint, decompress_shard)
                                                        .front()
                                                  : std::make_shared<const MappedFile>(file.path);
      const Shard shard = parse_shard(mapped_file->get_bytes(), settings_.format);
      if (!shard.has_header && shard.size() > 0 && settings_.format == DataFormat::automatic) {
        log_info("{} has no header; reading it as {}-bit token ids (override with --data-format u16 or u32)",
                 file.path.string(), 8 * shard.token_bytes);
      }
      dataset_.add_segment(file.path, shard, mapped_file);
    });
  }

  void add_text_files(std::span<const DataFile> files) {
    if (tokenizer_ == nullptr) {
      throw_invalid_input("{}: text data requires a tokenizer, but the model has none; add --tokenizer bytes or gpt2",
                          files[0].path.string());
    }
    const auto is_uncompressed_text = [](const DataFile& file) {
      return file.kind == FileKind::text && !file.is_compressed;
    };
    if (tokenizer_->get_fingerprint() == make_byte_tokenizer()->get_fingerprint() &&
        files.size() <= kMaxMappedTextFiles && std::ranges::all_of(files, is_uncompressed_text)) {
      for (const DataFile& file : files) add_mapped_text(file.path);
    } else {
      add_tokenized_files(files);
    }
  }

 private:
  void add_mapped_text(const fs::path& path) {
    const auto file = std::make_shared<const MappedFile>(path);
    const std::string_view text = remove_byte_order_mark(file->get_bytes());
    if (text.empty()) return;
    dataset_.append_separator(*tokenizer_);
    dataset_.add_segment(path, {text}, file);
  }

  void add_tokenized_files(std::span<const DataFile> files) {
    std::string source_key =
        fmt::format("{}\n{}\n{}\n{}\n{}", tokenizer_->get_fingerprint(), static_cast<int>(settings_.format),
                    settings_.text_field, settings_.prompt_field, settings_.completion_field);
    std::string version_key = KILN_VERSION;
    std::vector<fs::path> paths;
    for (const DataFile& file : files) {
      source_key += '\0' + fs::absolute(paths.emplace_back(file.path)).lexically_normal().string();
      version_key += file.fingerprint;
    }
    const auto shards = get_or_create_cached_shards(source_key, version_key, [&](const fs::path& directory) {
      ShardWriter writer(directory / "tokens.bin", *tokenizer_, tokenizer_->get_name());
      tokenize_files(paths, settings_, *tokenizer_, std::bind_front(&ShardWriter::write, &writer));
      writer.finish();
    });
    const std::string name = fmt::format("{}{}, tokenized by {}", paths.front().string(),
                                         paths.size() > 1 ? " and subsequent text files" : "", tokenizer_->get_name());
    for (const auto& file : shards) {
      const Shard shard = parse_shard(file->get_bytes());
      if (file == shards.front() && shard.size() > 0) dataset_.append_separator(*tokenizer_);
      dataset_.add_segment(name, shard, file);
    }
  }

  TokenDataset& dataset_;
  const Tokenizer* tokenizer_;
  const DataSettings& settings_;
};

TokenDataset TokenDataset::load(const std::vector<std::string>& paths, const Tokenizer* tokenizer, i64 vocab_size,
                                const DataSettings& settings) {
  std::vector<DataFile> files;
  for (const fs::path& path : expand_paths(paths)) files.push_back(inspect_data_file(path, settings.format));
  TokenDataset dataset(vocab_size);
  if (tokenizer != nullptr && tokenizer->get_vocab_size() > vocab_size) {
    dataset.invalid_id_hint_ = fmt::format("the tokenizer {} requires a --model with vocab_size >= {}",
                                           tokenizer->get_name(), tokenizer->get_vocab_size());
  }
  Loader loader(dataset, tokenizer, settings);
  for (auto file = files.begin(); file != files.end();) {
    const auto next_shard =
        std::find_if(file, files.end(), [](const DataFile& candidate) { return candidate.kind == FileKind::tokens; });
    if (next_shard == file) {
      loader.add_shard(*file++);
    } else {
      loader.add_text_files({file, next_shard});
      file = next_shard;
    }
  }
  dataset.check_tokenizers(tokenizer);
  dataset.validate_token_ids();
  return dataset;
}

void TokenDataset::add_text(std::string name, std::string_view text, const Tokenizer& tokenizer) {
  append_separator(tokenizer);
  add_tokens(std::move(name), tokenizer.encode(text));
}

void TokenDataset::append_separator(const Tokenizer& tokenizer) {
  if (size_ > 0) add_tokens("the EOS token of " + tokenizer.get_name(), {tokenizer.get_eos_id()});
}

void TokenDataset::add_tokens(std::string name, std::vector<i32> tokens) {
  const auto owned_tokens = std::make_shared<const std::vector<i32>>(std::move(tokens));
  add_segment(std::move(name), {to_byte_view(std::span(*owned_tokens)), sizeof(i32)}, nullptr);
  segments_.back().tokens = owned_tokens;
}

void TokenDataset::add_segment(std::string name, Shard shard, std::shared_ptr<const MappedFile> file) {
  size_ += segments_.emplace_back(Segment{std::move(name), std::move(shard), size_, std::move(file)}).shard.size();
}

void TokenDataset::check_tokenizers(const Tokenizer* tokenizer) const {
  std::string expected_fingerprint = tokenizer != nullptr ? tokenizer->get_fingerprint() : "";
  std::string expected_description = tokenizer != nullptr ? "the current tokenizer is " + tokenizer->get_name() : "";
  for (const Segment& segment : segments_) {
    const Shard& shard = segment.shard;
    if (shard.tokenizer_fingerprint.empty() || shard.tokenizer_fingerprint == expected_fingerprint) continue;
    if (!expected_fingerprint.empty()) {
      throw_invalid_input("{} was tokenized with {}, but {}; tokenize the text again, or change --tokenizer",
                          segment.name, shard.tokenizer_name, expected_description);
    }
    expected_fingerprint = shard.tokenizer_fingerprint;
    expected_description = fmt::format("{} with {}", segment.name, shard.tokenizer_name);
  }
}

void TokenDataset::validate_token_ids() const {
  constexpr i64 kBlockTokens = i64{1} << 18;
  std::vector<i32> block(kBlockTokens);
  for (const Segment& segment : segments_) {
    if (i64{1} << (8 * segment.shard.token_bytes) <= vocab_size_) continue;
    // Beyond kMaxPrevalidatedTokens, validate only a prefix of each file, which suffices to detect a wrong tokenizer.
    const i64 count =
        std::min(segment.shard.size(), std::max(kMaxPrevalidatedTokens - segment.start_index, kBlockTokens / 16));
    for (i64 processed_count = 0; processed_count < count; processed_count += kBlockTokens) {
      read_tokens(segment.start_index + processed_count,
                  std::span(block).first(std::min(kBlockTokens, count - processed_count)));
      if (segment.file) segment.file->release_pages();
    }
  }
}

TokenDataset TokenDataset::slice(i64 start_index, i64 count) const {
  TokenDataset sliced = *this;
  sliced.slice_offset_ += start_index;
  sliced.size_ = count;
  return sliced;
}

template <class Visitor>
void TokenDataset::for_each_segment(i64 start_index, i64 count, const Visitor& visitor) const {
  const i64 position = slice_offset_ + start_index;
  auto segment = std::partition_point(segments_.begin(), segments_.end(), [&](const Segment& candidate) {
    return candidate.start_index + candidate.shard.size() <= position;
  });
  for (i64 processed_count = 0; processed_count < count; ++segment) {
    const i64 offset = position + processed_count - segment->start_index;
    const i64 overlap_count = std::min(count - processed_count, segment->shard.size() - offset);
    visitor(*segment, offset, processed_count, overlap_count);
    processed_count += overlap_count;
  }
}

void TokenDataset::read_tokens(i64 start_index, std::span<i32> tokens) const {
  for_each_segment(
      start_index, std::ssize(tokens), [&](const Segment& segment, i64 offset, i64 processed_count, i64 count) {
        const std::span<i32> destination = tokens.subspan(processed_count, count);
        segment.shard.read_tokens(offset, destination);
        const auto invalid_token =
            std::find_if(destination.begin(), destination.end(), [&](u32 token) { return token >= vocab_size_; });
        if (invalid_token != destination.end()) {
          throw_invalid_input("{}: the token at position {} is {}, but the model's vocab_size is {}; {}", segment.name,
                              offset + (invalid_token - destination.begin()), static_cast<u32>(*invalid_token),
                              vocab_size_, invalid_id_hint_);
        }
      });
}

void TokenDataset::read_targets(i64 start_index, std::span<i32> targets) const {
  read_tokens(start_index, targets);
  for_each_segment(start_index, std::ssize(targets),
                   [&](const Segment& segment, i64 offset, i64 processed_count, i64 count) {
                     for (i64 i = 0; i < count && !segment.shard.prompt_mask.empty(); ++i) {
                       if (!segment.shard.is_in_loss(offset + i)) targets[processed_count + i] = kIgnoreIndex;
                     }
                   });
}

i64 TokenDataset::count_loss_tokens() const {
  i64 loss_token_count = std::max<i64>(size_ - 1, 0);
  for_each_segment(1, loss_token_count, [&](const Segment& segment, i64 offset, i64 /*done*/, i64 count) {
    for (i64 i = 0; i < count && !segment.shard.prompt_mask.empty(); ++i)
      loss_token_count -= segment.shard.is_in_loss(offset + i) ? 0 : 1;
  });
  return loss_token_count;
}

std::string TokenDataset::compute_fingerprint() const {
  constexpr size_t kMaxFullyHashedBytes = size_t{1} << 30;
  constexpr size_t kSampleCount = 1024;
  constexpr size_t kSampleBytes = 4096;
  size_t total_bytes = 0;
  for (const Segment& segment : segments_) total_bytes += segment.shard.ids.size();
  const bool is_sampled = total_bytes > kMaxFullyHashedBytes;

  std::string hash_input = fmt::format("{} {}", slice_offset_, size_);
  for (const Segment& segment : segments_) {
    const Shard& shard = segment.shard;
    hash_input += fmt::format(" {} {}", shard.size(), shard.content_hash);
    for (size_t offset = 0; offset < shard.ids.size();
         offset += is_sampled ? total_bytes / kSampleCount : kBlockBytes) {
      hash_input += compute_hash(shard.ids.substr(offset, is_sampled ? kSampleBytes : kBlockBytes));
      if (segment.file) segment.file->release_pages();
    }
  }
  return compute_hash(hash_input);
}

}  // namespace kiln
