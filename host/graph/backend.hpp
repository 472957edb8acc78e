#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "graph/program.hpp"

namespace kiln {

/// Whether a variant (one implementation of an op) supports a given op, and the resources it requires.
struct VariantSupport {
  std::string_view variant;
  std::string unsupported_reason;  // empty if the variant supports the op
  i64 workspace_bytes = 0;
  bool uses_side_stream = false;  // may overlap with later ops, so the planner delays reuse of its memory
};

/// Returns a device's variants for an op in priority order. The device need not be present.
using VariantRegistry = std::function<std::vector<VariantSupport>(const Op&)>;

struct SelectedVariant {
  const OpNode* node;
  std::string_view variant;
  i64 workspace_offset = 0;  // in bytes, relative to the workspace of the BufferTable passed to bind_ops
};

using Runnable = std::function<void()>;

/// Operations are queued and execute in order. Only `measure_seconds`, `synchronize` and the Runnable returned by
/// `download` block until they complete.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string get_name() const = 0;
  [[nodiscard]] virtual VariantRegistry get_variant_registry() const = 0;
  [[nodiscard]] virtual i64 get_free_bytes() const = 0;

  virtual std::shared_ptr<std::byte> allocate(i64 bytes) = 0;

  /// Allocates host memory for full-bandwidth transfers (pinned on a GPU). It is slow, so any thread may call it.
  virtual std::shared_ptr<std::byte> allocate_host(i64 bytes) = 0;

  virtual void fill(std::byte* destination, unsigned char value, i64 bytes) = 0;

  /// `source` may be reused as soon as this returns.
  virtual void upload(std::byte* destination, std::span<const std::byte> source) = 0;

  /// Enqueues a copy of `source`. `destination` is valid after the returned Runnable has been called.
  [[nodiscard]] virtual Runnable download(std::span<std::byte> destination, const std::byte* source) = 0;

  /// Returns one Runnable per op list, compiling all required kernels in one batch. Does not access the buffers.
  virtual std::vector<Runnable> bind_ops(const std::vector<std::vector<SelectedVariant>>& op_lists,
                                         const BufferTable& buffer_table) = 0;

  /// Returns an equivalent Runnable with the least launch overhead: a CUDA graph on a GPU.
  virtual Runnable capture_graph(Runnable runnable) = 0;

  /// Runs uncaptured `runnables` back to back and returns the device time of each, in seconds.
  virtual std::vector<double> measure_seconds(std::span<const Runnable> runnables) = 0;

  virtual void synchronize() = 0;
};

}  // namespace kiln
