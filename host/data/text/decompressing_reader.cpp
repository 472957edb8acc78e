#include "data/text/decompressing_reader.hpp"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <utility>

#include "base/error.hpp"

namespace kiln {

class DecompressingReader::Decompressor {
 public:
  struct Result {
    size_t read_bytes, written_bytes;
    bool ends_frame;  // another frame may follow, as in concatenated files
  };

  virtual ~Decompressor() = default;
  virtual Result decompress(std::string_view source, std::span<char> destination) = 0;
};

namespace {

constexpr size_t kBlockBytes = size_t{1} << 16;

class GzipDecompressor final : public DecompressingReader::Decompressor {
 public:
  GzipDecompressor() {
    if (inflateInit2(&stream_, 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  GzipDecompressor(const GzipDecompressor&) = delete;
  GzipDecompressor& operator=(const GzipDecompressor&) = delete;
  ~GzipDecompressor() override { inflateEnd(&stream_); }

  Result decompress(std::string_view source, std::span<char> destination) override {
    stream_.next_in = reinterpret_cast<const Bytef*>(source.data());
    stream_.avail_in = source.size();
    stream_.next_out = reinterpret_cast<Bytef*>(destination.data());
    stream_.avail_out = destination.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
      throw_invalid_input("corrupt gzip data: {}", stream_.msg != nullptr ? stream_.msg : zError(status));
    }
    if (status == Z_STREAM_END) inflateReset(&stream_);
    return {source.size() - stream_.avail_in, destination.size() - stream_.avail_out, status == Z_STREAM_END};
  }

 private:
  z_stream stream_{};
};

class ZstdDecompressor final : public DecompressingReader::Decompressor {
 public:
  Result decompress(std::string_view source, std::span<char> destination) override {
    ZSTD_inBuffer input{source.data(), source.size(), 0};
    ZSTD_outBuffer output{destination.data(), destination.size(), 0};
    const size_t status = ZSTD_decompressStream(stream_.get(), &output, &input);
    if (ZSTD_isError(status) != 0) {
      throw_invalid_input("corrupt zstd data, or a window size over 128 MiB: {}", ZSTD_getErrorName(status));
    }
    return {input.pos, output.pos, status == 0};
  }

 private:
  std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> stream_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

DecompressingReader::DecompressingReader(const fs::path& path)
    : file_(path, std::ios::binary), block_(kBlockBytes, '\0') {
  if (!file_) throw_invalid_input("cannot read the file: {}", get_errno_message());
  read_block();
  const auto magic = read_value<u32>(unread_, 0);
  if (unread_.starts_with("\x1f\x8b\x08")) decompressor_ = std::make_unique<GzipDecompressor>();
  if (magic == ZSTD_MAGICNUMBER || (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START) {
    decompressor_ = std::make_unique<ZstdDecompressor>();
  }
}

DecompressingReader::~DecompressingReader() = default;

void DecompressingReader::read_block() {
  file_.read(block_.data(), kBlockBytes);
  if (file_.bad()) throw_invalid_input("cannot read the file: {}", get_errno_message());
  unread_ = std::string_view(block_).substr(0, file_.gcount());
  bytes_read_ += file_.gcount();
}

bool DecompressingReader::read_at_least(std::string& text, size_t size) {
  while (text.size() < size) {
    if (unread_.empty()) read_block();
    if (unread_.empty() && at_frame_boundary_) return false;
    if (!decompressor_) {
      text += std::exchange(unread_, {});
      continue;
    }
    const size_t previous_size = text.size();
    text.resize(previous_size + kBlockBytes);
    const Decompressor::Result result = decompressor_->decompress(unread_, std::span(text).subspan(previous_size));
    text.resize(previous_size + result.written_bytes);
    at_frame_boundary_ = result.ends_frame;
    if (unread_.empty() && result.written_bytes == 0 && !at_frame_boundary_)
      throw_invalid_input("the compressed data is truncated");
    unread_.remove_prefix(result.read_bytes);
  }
  return true;
}

}  // namespace kiln
