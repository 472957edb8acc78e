#pragma once

#include <fstream>
#include <memory>

#include "abi/common.h"
#include "base/os/files.hpp"

namespace kiln {

/// Reads a file or pipe sequentially, and transparently decompresses gzip and zstd.
class DecompressingReader {
 public:
  class Decompressor;

  explicit DecompressingReader(const fs::path& path);
  DecompressingReader(const DecompressingReader&) = delete;
  DecompressingReader& operator=(const DecompressingReader&) = delete;
  ~DecompressingReader();

  /// Appends to `text` until it has at least `size` bytes. Returns false if the input ends first.
  bool read_at_least(std::string& text, size_t size);

  [[nodiscard]] bool is_compressed() const { return decompressor_ != nullptr; }

  /// Returns the number of bytes read from the file, before decompression.
  [[nodiscard]] i64 get_bytes_read() const { return bytes_read_; }

 private:
  void read_block();

  std::ifstream file_;
  std::string block_;
  std::string_view unread_;  // the unconsumed suffix of `block_`
  std::unique_ptr<Decompressor> decompressor_;
  bool at_frame_boundary_ = true;  // whether end of file is valid at this point
  i64 bytes_read_ = 0;
};

}  // namespace kiln
