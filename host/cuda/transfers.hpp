#pragma once

#include <array>

#include "cuda/stream.hpp"

namespace kiln::cuda {

/// Asynchronous copies between host and device, staged through pinned memory. Copies above 16 MiB are synchronous.
class TransferQueue {
 public:
  explicit TransferQueue(Stream stream) : stream_(std::move(stream)) {}

  /// The host-to-device copy runs on a second stream, overlapping earlier work. Only the final device-to-device copy
  /// into `destination` is ordered on the main stream.
  void upload(std::byte* destination, std::span<const std::byte> source);

  /// Returns a function that waits for the copy and then writes the data to `destination`.
  std::function<void()> download(std::span<std::byte> destination, const std::byte* source);

 private:
  struct StagingBuffer {
    std::shared_ptr<std::byte> pinned_buffer, device_buffer;
    size_t capacity_bytes = 0;
    Event completion_event;

    void reserve(size_t byte_count);
  };

  Stream stream_;
  Stream upload_stream_;
  std::array<StagingBuffer, 3> upload_buffers_;
  size_t next_upload_index_ = 0;
  std::vector<std::shared_ptr<StagingBuffer>> download_buffers_;
};

}  // namespace kiln::cuda
