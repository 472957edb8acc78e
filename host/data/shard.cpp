#include "data/shard.hpp"

#include <algorithm>
#include <fstream>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "formats/llmc_header.hpp"

namespace kiln {
namespace {

/// llm.c's shard header. llm.c uses only the first three values, so kiln stores its metadata in the second half.
struct Header {
  LlmcKind magic;
  i32 version, token_count;
  i32 unused[125];
  char signature[4];
  char tokenizer_fingerprint[32];
  char content_hash[32];  // of the ids and the prompt mask
  char tokenizer_name[444];
};
static_assert(sizeof(Header) == kLlmcHeaderBytes);

constexpr std::string_view kSignature = "kiln";

struct ShardKind {
  LlmcKind magic;
  i32 version;
  i64 token_bytes;
};

constexpr ShardKind kUint16Shard{LlmcKind::uint16_shard, 1, 2};
constexpr ShardKind kUint32Shard{LlmcKind::uint32_shard, 7, 4};

/// Set in `version` if a prompt mask (one bit per token) follows the ids. Other programs then reject the shard instead
/// of training on its prompts.
constexpr i32 kPromptMaskFlag = 1 << 16;

constexpr size_t kBufferBytes = size_t{1} << 20;

std::string_view read_string_field(std::string_view file, size_t offset, size_t size) {
  const std::string_view field = file.substr(offset, size);
  return field.substr(0, field.find('\0'));
}

Shard parse_with_header(std::string_view file) {
  if (file.size() < sizeof(Header))
    throw_invalid_input("the file is truncated within its {}-byte header", sizeof(Header));
  const auto header = read_value<Header>(file, 0);
  const ShardKind& kind = header.magic == kUint16Shard.magic ? kUint16Shard : kUint32Shard;
  if ((header.version & ~kPromptMaskFlag) != kind.version) {
    throw_invalid_input("unsupported shard version {}; expected {}", header.version, kind.version);
  }
  const std::string_view body = file.substr(sizeof(Header));
  const i64 id_bytes = header.token_count * kind.token_bytes;
  const i64 expected_bytes = id_bytes + ((header.version & kPromptMaskFlag) != 0 ? ceil_div(header.token_count, 8) : 0);
  if (expected_bytes != std::ssize(body)) {
    throw_invalid_input("the header declares {} tokens ({} bytes), but {} bytes follow", header.token_count,
                        expected_bytes, body.size());
  }
  Shard shard{body.substr(0, id_bytes), kind.token_bytes, true, body.substr(id_bytes)};
  if (is_kiln_shard(file)) {
    shard.content_hash = read_string_field(file, offsetof(Header, content_hash), sizeof header.content_hash);
    shard.tokenizer_fingerprint =
        read_string_field(file, offsetof(Header, tokenizer_fingerprint), sizeof header.tokenizer_fingerprint);
    shard.tokenizer_name = read_string_field(file, offsetof(Header, tokenizer_name), sizeof header.tokenizer_name);
    std::erase_if(shard.tokenizer_name, [](unsigned char c) { return c < ' '; });
  }
  return shard;
}

/// Returns 2 or 4. Pairs of 16-bit ids read as uint32 exceed any vocabulary size, unless every second id is near zero.
i64 infer_token_bytes(std::string_view file) {
  constexpr u32 kPlausibleTokenIdLimit = 1 << 18;
  const std::string_view sample = file.substr(0, size_t{1} << 16);
  if (is_llmc_file(sample)) {
    throw_invalid_input("the file is an llm.c file but not a token shard; exclude it");
  }
  if (!sample.empty() && std::ranges::none_of(sample, [](unsigned char byte) { return byte < '\t'; })) {
    throw_invalid_input(
        "the file has a token shard's extension but looks like text; specify --data-format text, u16 or u32");
  }
  for (size_t offset = 0; offset + 4 <= sample.size(); offset += 4) {
    if (read_value<u32>(sample, offset) >= kPlausibleTokenIdLimit) return 2;
  }
  return file.size() % 4 == 0 || file.size() > sample.size() ? 4 : 2;
}

template <class Stored>
void convert_to_int32(const char* bytes, std::span<i32> tokens) {
  std::copy_n(reinterpret_cast<const Stored*>(bytes), tokens.size(), tokens.begin());
}

template <class Stored>
void append_tokens_as(std::string& bytes, std::span<const i32> tokens) {
  const size_t end = bytes.size();
  bytes.resize(end + tokens.size() * sizeof(Stored));
  std::ranges::copy(tokens, reinterpret_cast<Stored*>(bytes.data() + end));
}

fs::path make_numbered_path(const fs::path& path, size_t number) {
  return path.parent_path() / fmt::format("{}_{:06}{}", path.stem().string(), number, path.extension().string());
}

}  // namespace

void Shard::read_tokens(i64 start_index, std::span<i32> tokens) const {
  const char* const bytes = ids.data() + start_index * token_bytes;
  if (token_bytes == 1) convert_to_int32<unsigned char>(bytes, tokens);
  if (token_bytes == 2) convert_to_int32<u16>(bytes, tokens);
  if (token_bytes == 4) convert_to_int32<i32>(bytes, tokens);
}

bool has_shard_header(std::string_view file) {
  const LlmcKind magic = read_llmc_kind(file);
  return magic == kUint16Shard.magic || magic == kUint32Shard.magic;
}

bool is_kiln_shard(std::string_view file) {
  return has_shard_header(file) && file.size() >= sizeof(Header) &&
         file.substr(offsetof(Header, signature)).starts_with(kSignature);
}

Shard parse_shard(std::string_view file, DataFormat format) {
  if (has_shard_header(file)) return parse_with_header(file);
  const i64 token_bytes = format == DataFormat::ids16 ? 2 : format == DataFormat::ids32 ? 4 : infer_token_bytes(file);
  if (file.size() % token_bytes != 0) {
    throw_invalid_input(
        "the file has no header, and its size of {} bytes is not a multiple of the {}-bit token id size", file.size(),
        8 * token_bytes);
  }
  return {file, token_bytes};
}

ShardWriter::ShardWriter(fs::path path, const Tokenizer& tokenizer, std::string tokenizer_name, i64 max_shard_tokens)
    : path_(std::move(path)),
      tokenizer_fingerprint_(tokenizer.get_fingerprint()),
      tokenizer_name_(std::move(tokenizer_name)),
      token_bytes_(tokenizer.get_vocab_size() <= 1 << 16 ? 2 : 4),
      max_shard_tokens_(max_shard_tokens) {
  begin_shard();
}

void ShardWriter::begin_shard() {
  file_.emplace(temporary_files_.emplace_back(path_).get_path()).write(std::string(sizeof(Header), '\0'));
  token_count_ = 0;
  content_hash_.clear();
  prompt_mask_.clear();
}

void ShardWriter::write(std::span<const i32> tokens, bool in_loss) {
  while (!tokens.empty()) {
    if (token_count_ == max_shard_tokens_) {
      end_shard();
      begin_shard();
    }
    const auto free_token_count = static_cast<i64>(kBufferBytes - buffer_.size()) / token_bytes_;
    const i64 count = std::min({std::ssize(tokens), max_shard_tokens_ - token_count_, free_token_count});
    (token_bytes_ == 2 ? append_tokens_as<u16> : append_tokens_as<i32>)(buffer_, tokens.first(count));
    if (count == free_token_count) flush();
    if (!in_loss) {
      prompt_mask_.resize(ceil_div(token_count_ + count, 8));
      for (i64 token_index = token_count_; token_index < token_count_ + count; ++token_index)
        prompt_mask_[token_index / 8] |= 1 << token_index % 8;
    }
    token_count_ += count;
    tokens = tokens.subspan(count);
  }
}

void ShardWriter::flush() {
  content_hash_ = compute_hash(content_hash_ + compute_hash(buffer_));
  file_->write(buffer_);
  buffer_.clear();
}

void ShardWriter::end_shard() {
  flush();
  const ShardKind& kind = token_bytes_ == 2 ? kUint16Shard : kUint32Shard;
  Header header{kind.magic, kind.version, static_cast<i32>(token_count_)};
  if (!prompt_mask_.empty()) {
    header.version |= kPromptMaskFlag;
    file_->write(prompt_mask_);
    file_->write(std::string(ceil_div(token_count_, 8) - prompt_mask_.size(), '\0'));
    content_hash_ = compute_hash(content_hash_ + compute_hash(prompt_mask_));
  }
  kSignature.copy(header.signature, sizeof header.signature);
  tokenizer_fingerprint_.copy(header.tokenizer_fingerprint, sizeof header.tokenizer_fingerprint);
  content_hash_.copy(header.content_hash, sizeof header.content_hash);
  tokenizer_name_.copy(header.tokenizer_name, sizeof header.tokenizer_name);
  std::fstream stream(temporary_files_.back().get_path(), std::ios::in | std::ios::out | std::ios::binary);
  if (!(stream << to_byte_view(std::span(&header, 1))).flush())
    throw_runtime_error("cannot write {}", temporary_files_.back().get_path().string());
  file_->sync();
}

std::vector<fs::path> ShardWriter::finish() {
  end_shard();
  for (const fs::path& old_path : list_shard_files(path_)) fs::remove(old_path);
  std::vector<fs::path> paths;
  for (const TemporaryPath& temporary : temporary_files_) {
    fs::rename(temporary.get_path(),
               paths.emplace_back(temporary_files_.size() == 1 ? path_ : make_numbered_path(path_, paths.size())));
  }
  return paths;
}

std::vector<fs::path> list_shard_files(const fs::path& path) {
  std::vector<fs::path> paths;
  while (fs::exists(make_numbered_path(path, paths.size()))) paths.push_back(make_numbered_path(path, paths.size()));
  if (fs::exists(path)) paths.push_back(path);
  return paths;
}

}  // namespace kiln
