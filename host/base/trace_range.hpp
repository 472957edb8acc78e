#pragma once

namespace kiln {

/// Scoped NVTX range, shown by Nsight. The overhead is negligible when no profiler is attached.
class TraceRange {
 public:
  explicit TraceRange(const char* name);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace kiln
