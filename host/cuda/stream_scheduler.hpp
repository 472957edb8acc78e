// Schedules an ordered list of bound calls on multiple CUDA streams.
#pragma once

#include <array>

#include "cuda/stream.hpp"
#include "graph/backend.hpp"

namespace kiln::cuda {

/// The byte ranges that a call accesses (reads or writes), and those that it writes.
struct MemoryAccessSet {
  std::vector<std::span<const std::byte>> accessed, written;

  [[nodiscard]] bool conflicts_with(const MemoryAccessSet& other) const;
};

/// The stream that a call runs on. `side` is for calls whose results are not needed soon. `communication` is for the
/// gradient exchange, which mostly waits for other ranks.
enum class StreamKind { main, side, communication };

using Streams = std::array<Stream, 3>;

struct BoundCall {
  std::string label;  // for error messages and profiler ranges
  Phase phase;
  std::function<void(const Stream&)> launch;
  StreamKind stream_kind;
  MemoryAccessSet access_set;
};

/// Returns a runnable that is equivalent to running `calls` in order on the main stream. The main stream waits for a
/// call on another stream only before a call with a conflicting access set, and after the last call.
Runnable schedule_calls(std::vector<BoundCall> calls, const Streams& streams);

}  // namespace kiln::cuda
