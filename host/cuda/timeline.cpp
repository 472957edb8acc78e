#include "cuda/timeline.hpp"

namespace kiln::cuda {

void Timeline::instrument_call(BoundCall& call) {
  const InstrumentedCall& instrumented =
      instrumented_calls_.emplace_back(InstrumentedCall{{call.label, call.phase, call.stream_kind}});
  call.launch = [instrumented, flags = record_flags_, launch = std::move(call.launch)](const Stream& stream) {
    get_driver().cuEventRecordWithFlags(instrumented.start.get(), stream.get(), flags);
    launch(stream);
    get_driver().cuEventRecordWithFlags(instrumented.end.get(), stream.get(), flags);
  };
}

std::vector<TimedCall> Timeline::measure_calls(const Runnable& runnable, const Stream& stream) const {
  const Event origin(CU_EVENT_DEFAULT);
  stream.record_event(origin);
  runnable();
  stream.synchronize();
  const auto get_elapsed_seconds = [&](const Event& event) {
    float milliseconds = -1;  // unchanged if the event was never recorded
    get_driver().cuEventElapsedTime.unchecked(&milliseconds, origin.get(), event.get());
    return milliseconds * 1e-3;
  };
  std::vector<TimedCall> calls;
  for (const auto& [call, start, end] : instrumented_calls_) {
    const TimedCall timed{call.label, call.phase, call.stream_kind, get_elapsed_seconds(start),
                          get_elapsed_seconds(end)};
    if (timed.start_seconds > 0) calls.push_back(timed);
  }
  return calls;
}

}  // namespace kiln::cuda
