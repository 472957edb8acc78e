#include "cuda/stream.hpp"

#include "base/os/memory.hpp"

namespace kiln::cuda {
namespace {

CUdeviceptr to_device_pointer(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

Context::Context(int device_index) {
  get_driver().cuDeviceGet(&device_, device_index);
  get_driver().cuDevicePrimaryCtxRetain(&context_, device_);
  make_current();
}

Context::~Context() { get_driver().cuDevicePrimaryCtxRelease.unchecked(device_); }

i64 Context::get_free_bytes() const {
  make_current();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  get_driver().cuMemGetInfo(&free_bytes, &total_bytes);
  return static_cast<i64>(free_bytes);
}

std::shared_ptr<std::byte> allocate_on_device(i64 byte_count) {
  CUdeviceptr address = 0;
  get_driver().cuMemAlloc(&address, byte_count);
  return {std::bit_cast<std::byte*>(address),
          [](std::byte* memory) { get_driver().cuMemFree.unchecked(to_device_pointer(memory)); }};
}

std::shared_ptr<std::byte> allocate_pinned(i64 byte_count) {
  void* memory = nullptr;
  get_driver().cuMemHostAlloc(&memory, byte_count, 0);
  return make_shared_handle(static_cast<std::byte*>(memory), get_driver().cuMemFreeHost);
}

std::shared_ptr<std::byte> allocate_pinned_pages(i64 byte_count) {
  const auto pages = allocate_pages(byte_count);
  // Touch the pages in parallel. Otherwise cuMemHostRegister does so on one core while holding the driver's lock.
#pragma omp parallel for
  for (i64 offset = 0; offset < byte_count; offset += 4096) pages.get()[offset] = {};
  get_driver().cuMemHostRegister(pages.get(), byte_count, 0);
  return {pages.get(), [pages](std::byte* memory) { get_driver().cuMemHostUnregister.unchecked(memory); }};
}

Event::Event(unsigned flags) {
  CUevent event = nullptr;
  get_driver().cuEventCreate(&event, flags);
  handle_ = make_shared_handle(event, get_driver().cuEventDestroy);
}

Stream::Stream() {
  CUstream stream = nullptr;
  get_driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
  handle_ = make_shared_handle(stream, get_driver().cuStreamDestroy);
}

void Stream::copy_async(void* destination, const void* source, size_t byte_count) const {
  get_driver().cuMemcpyAsync(to_device_pointer(destination), to_device_pointer(source), byte_count, get());
}

void Stream::memset_async(void* destination, unsigned char value, size_t byte_count) const {
  if (byte_count > 0) get_driver().cuMemsetD8Async(to_device_pointer(destination), value, byte_count, get());
}

void Stream::record_event(const Event& event) const {
  get_driver().cuEventRecordWithFlags(event.get(), get(), CU_EVENT_RECORD_DEFAULT);
}

void Stream::wait_event(const Event& event) const { get_driver().cuStreamWaitEvent(get(), event.get(), 0); }

void Stream::synchronize() const { get_driver().cuStreamSynchronize(get()); }

Stream::Task Stream::capture_graph(Task task) const {
  CUgraph graph = nullptr;
  // Thread-local mode allows other threads to allocate and copy during the capture.
  get_driver().cuStreamBeginCapture(get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    task();
  } catch (...) {
    get_driver().cuStreamEndCapture.unchecked(get(), &graph);
    throw;
  }
  get_driver().cuStreamEndCapture(get(), &graph);
  const auto graph_guard = make_shared_handle(graph, get_driver().cuGraphDestroy);
  CUgraphExec executable = nullptr;
  get_driver().cuGraphInstantiateWithFlags(&executable, graph, 0);
  return [stream = handle_, task = std::move(task),
          graph_exec = make_shared_handle(executable, get_driver().cuGraphExecDestroy)] {
    get_driver().cuGraphLaunch(graph_exec.get(), stream.get());
  };
}

std::vector<double> Stream::time_tasks(std::span<const Task> tasks) const {
  std::vector<Event> events;
  for (size_t i = 0; i <= tasks.size(); ++i) events.emplace_back(CU_EVENT_DEFAULT);
  const Task launch_graph = capture_graph([&] {
    for (size_t i = 0; i < events.size(); ++i) {
      get_driver().cuEventRecordWithFlags(events[i].get(), get(), CU_EVENT_RECORD_EXTERNAL);
      if (i < tasks.size()) tasks[i]();
    }
  });
  launch_graph();
  synchronize();
  std::vector<double> seconds;
  for (size_t i = 0; i < tasks.size(); ++i) {
    float milliseconds = 0;
    get_driver().cuEventElapsedTime(&milliseconds, events[i].get(), events[i + 1].get());
    seconds.push_back(milliseconds * 1e-3);
  }
  return seconds;
}

}  // namespace kiln::cuda
