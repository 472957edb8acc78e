// RAII wrappers for CUDA driver handles.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "cuda/libraries/driver.hpp"

namespace kiln::cuda {

/// Wraps a handle from an NVIDIA library in a shared_ptr whose deleter is the library function `destroy`.
template <class T, class Destroy>
std::shared_ptr<T> make_shared_handle(T* handle, const Destroy& destroy) {
  return {handle, destroy.unchecked};
}

/// Retains a device's primary context and makes it current on the calling thread.
class Context {
 public:
  explicit Context(int device_index);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  void make_current() const { get_driver().cuCtxSetCurrent(context_); }
  [[nodiscard]] i64 get_free_bytes() const;

 private:
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
};

std::shared_ptr<std::byte> allocate_on_device(i64 byte_count);
std::shared_ptr<std::byte> allocate_pinned(i64 byte_count);

/// Pinned memory backed by huge pages, which are faster to allocate and free for buffers of several gigabytes.
std::shared_ptr<std::byte> allocate_pinned_pages(i64 byte_count);

class Event {
 public:
  explicit Event(unsigned flags = CU_EVENT_DISABLE_TIMING);

  [[nodiscard]] CUevent get() const { return handle_.get(); }
  void synchronize() const { get_driver().cuEventSynchronize(get()); }

 private:
  std::shared_ptr<CUevent_st> handle_;
};

class Stream {
 public:
  using Task = std::function<void()>;

  Stream();

  [[nodiscard]] CUstream get() const { return handle_.get(); }

  /// `source` and `destination` may each be host or device memory.
  void copy_async(void* destination, const void* source, size_t byte_count) const;
  void memset_async(void* destination, unsigned char value, size_t byte_count) const;
  void record_event(const Event& event) const;
  void wait_event(const Event& event) const;
  void synchronize() const;

  /// Captures what `task` enqueues on this stream as a CUDA graph. The result launches the graph and keeps `task`
  /// alive.
  [[nodiscard]] Task capture_graph(Task task) const;

  /// Returns the GPU seconds of each task. The tasks run as one CUDA graph, so host launch overhead is excluded.
  [[nodiscard]] std::vector<double> time_tasks(std::span<const Task> tasks) const;

 private:
  std::shared_ptr<CUstream_st> handle_;
};

}  // namespace kiln::cuda
