#include "cuda/transfers.hpp"

#include <algorithm>

#include "base/os/memory.hpp"

namespace kiln::cuda {
namespace {

/// Larger copies transfer weights and are too infrequent to justify pinned staging buffers.
constexpr size_t kMaxStagedBytes = size_t{16} << 20;

}  // namespace

void TransferQueue::StagingBuffer::reserve(size_t byte_count) {
  completion_event.synchronize();
  if (byte_count <= capacity_bytes) return;
  pinned_buffer = allocate_pinned(static_cast<i64>(byte_count));
  device_buffer.reset();
  capacity_bytes = byte_count;
}

void TransferQueue::upload(std::byte* destination, std::span<const std::byte> source) {
  if (source.size() > kMaxStagedBytes) {
    stream_.copy_async(destination, source.data(), source.size());
    stream_.synchronize();
    return;
  }
  StagingBuffer& staging = upload_buffers_[next_upload_index_++ % upload_buffers_.size()];
  staging.reserve(source.size());
  if (!staging.device_buffer) staging.device_buffer = allocate_on_device(static_cast<i64>(staging.capacity_bytes));
  copy_bytes(source, staging.pinned_buffer.get());
  upload_stream_.copy_async(staging.device_buffer.get(), staging.pinned_buffer.get(), source.size());
  upload_stream_.record_event(staging.completion_event);
  stream_.wait_event(staging.completion_event);
  stream_.copy_async(destination, staging.device_buffer.get(), source.size());
  stream_.record_event(staging.completion_event);
}

std::function<void()> TransferQueue::download(std::span<std::byte> destination, const std::byte* source) {
  if (destination.size() > kMaxStagedBytes) {
    stream_.copy_async(destination.data(), source, destination.size());
    stream_.synchronize();
    return [] {};
  }
  const auto unused_buffer = std::find_if(download_buffers_.begin(), download_buffers_.end(),
                                          [](const auto& staging) { return staging.use_count() == 1; });
  const std::shared_ptr<StagingBuffer> staging =
      unused_buffer != download_buffers_.end() ? *unused_buffer
                                               : download_buffers_.emplace_back(std::make_shared<StagingBuffer>());
  staging->reserve(destination.size());
  stream_.copy_async(staging->pinned_buffer.get(), source, destination.size());
  stream_.record_event(staging->completion_event);
  return [staging, destination] {
    staging->completion_event.synchronize();
    copy_bytes({staging->pinned_buffer.get(), destination.size()}, destination.data());
  };
}

}  // namespace kiln::cuda
