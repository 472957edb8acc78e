#pragma once

#include <future>
#include <memory>

#include "base/hash.hpp"
#include "base/os/files.hpp"

namespace kiln {

/// Double-buffered writer for large files: one block is hashed and written while the caller fills the next.
class AsyncFileWriter {
 public:
  static constexpr size_t kBlockBytes = size_t{32} << 20;

  explicit AsyncFileWriter(const fs::path& path);

  void append(std::string_view bytes);

  /// Writes the remaining bytes, waits for fsync, and returns the hash of the file's contents.
  std::string finalize();

 private:
  void submit_block();
  void wait_for_block();

  OutputFile file_;
  IncrementalHasher hasher_;
  std::shared_ptr<std::byte> fill_buffer_, in_flight_buffer_;
  size_t filled_bytes_ = 0;
  // Declared last, so that their destructors wait for the tasks before the buffers and the file are destroyed.
  std::future<void> hash_task_, write_task_, sync_task_;
};

}  // namespace kiln
