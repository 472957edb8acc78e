#pragma once

#include "cuda/stream_scheduler.hpp"

namespace kiln::cuda {

struct TimedCall {
  std::string label;
  Phase phase;
  StreamKind stream_kind;
  double start_seconds, end_seconds;  // relative to the start of the measurement
};

/// Measures when calls run on the GPU, on any stream, by recording a CUDA event before and after each call.
class Timeline {
 public:
  explicit Timeline(bool use_cuda_graphs)
      : record_flags_(use_cuda_graphs ? CU_EVENT_RECORD_EXTERNAL : CU_EVENT_RECORD_DEFAULT) {}

  void instrument_call(BoundCall& call);

  /// Runs `runnable`, which must enqueue on `stream`. For a call that runs several times, returns the last execution.
  [[nodiscard]] std::vector<TimedCall> measure_calls(const Runnable& runnable, const Stream& stream) const;

 private:
  struct InstrumentedCall {
    TimedCall call;
    Event start{CU_EVENT_DEFAULT}, end{CU_EVENT_DEFAULT};
  };

  unsigned record_flags_;
  std::vector<InstrumentedCall> instrumented_calls_;
};

}  // namespace kiln::cuda
