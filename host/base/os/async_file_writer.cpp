#include "base/os/async_file_writer.hpp"

#include "base/os/memory.hpp"

namespace kiln {
namespace {

constexpr size_t kSectorBytes = 4096;

}  // namespace

AsyncFileWriter::AsyncFileWriter(const fs::path& path)
    : file_(path), fill_buffer_(allocate_pages(kBlockBytes)), in_flight_buffer_(allocate_pages(kBlockBytes)) {
  // Use O_DIRECT: populating the page cache can be slower than the disk, and would evict the training data.
  file_.enable_direct_io();
}

void AsyncFileWriter::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t copied_bytes =
        bytes.copy(reinterpret_cast<char*>(fill_buffer_.get()) + filled_bytes_, kBlockBytes - filled_bytes_);
    bytes.remove_prefix(copied_bytes);
    filled_bytes_ += copied_bytes;
    if (filled_bytes_ == kBlockBytes) submit_block();
  }
}

void AsyncFileWriter::submit_block() {
  const std::string_view block = to_byte_view(std::span(fill_buffer_.get(), filled_bytes_));
  wait_for_block();
  hash_task_ = std::async(std::launch::async, [this, block] { hasher_.update(block); });
  write_task_ = std::async(std::launch::async, [this, block] {
    const size_t aligned_bytes = block.size() / kSectorBytes * kSectorBytes;
    file_.write(block.substr(0, aligned_bytes));
    file_.write(block.substr(aligned_bytes));
  });
  std::swap(fill_buffer_, in_flight_buffer_);
  filled_bytes_ = 0;

  // A virtual disk has its own write cache. Flush it in the background to shorten the final fsync.
  if (sync_task_.valid() && sync_task_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) sync_task_.get();
  if (!sync_task_.valid()) sync_task_ = std::async(std::launch::async, [this] { file_.sync(); });
}

void AsyncFileWriter::wait_for_block() {
  if (hash_task_.valid()) hash_task_.get();
  if (write_task_.valid()) write_task_.get();
}

std::string AsyncFileWriter::finalize() {
  submit_block();
  wait_for_block();
  sync_task_.get();
  file_.sync();
  return hasher_.get_hex_digest();
}

}  // namespace kiln
