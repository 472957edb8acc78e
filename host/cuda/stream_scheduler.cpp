#include "cuda/stream_scheduler.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"
#include "base/trace_range.hpp"

namespace kiln::cuda {
namespace {

bool has_overlap(const std::vector<std::span<const std::byte>>& ranges,
                 const std::vector<std::span<const std::byte>>& other_ranges) {
  return std::any_of(ranges.begin(), ranges.end(), [&](const auto& a) {
    return std::any_of(other_ranges.begin(), other_ranges.end(),
                       [&](const auto& b) { return a.data() < b.data() + b.size() && b.data() < a.data() + a.size(); });
  });
}

class StreamScheduler {
 public:
  StreamScheduler(std::vector<BoundCall> calls, Streams streams)
      : calls_(std::move(calls)), streams_(std::move(streams)) {
    for (const StreamKind stream_kind : {StreamKind::side, StreamKind::communication}) plan_joins(stream_kind);
  }

  void operator()() const {
    for (size_t call_index = 0; call_index < calls_.size();) {
      const Phase phase = calls_[call_index].phase;
      const TraceRange phase_range(get_name(phase));
      for (; call_index < calls_.size() && calls_[call_index].phase == phase; ++call_index) launch_call(call_index);
    }
    wait_for_dependencies(calls_.size(), get_stream(StreamKind::main));
  }

 private:
  /// Adds the events that make calls on other streams wait for conflicting earlier calls on `stream_kind`.
  void plan_joins(StreamKind stream_kind) {
    std::vector<size_t> pending_calls;  // calls on `stream_kind` that the main stream has not waited for yet
    for (size_t i = 0; i < calls_.size(); ++i) {
      if (calls_[i].stream_kind == stream_kind) {
        pending_calls.push_back(i);
        continue;
      }
      const auto has_conflict = [&](size_t other_index) {
        return calls_[i].access_set.conflicts_with(calls_[other_index].access_set);
      };
      const auto last_conflict = std::find_if(pending_calls.rbegin(), pending_calls.rend(), has_conflict);
      if (last_conflict == pending_calls.rend()) continue;
      join_events_.emplace(i, completion_events_[*last_conflict]);
      // A stream runs in order, so waiting for one call also covers the calls before it.
      if (calls_[i].stream_kind == StreamKind::main) pending_calls.erase(pending_calls.begin(), last_conflict.base());
    }
    if (!pending_calls.empty()) join_events_.emplace(calls_.size(), completion_events_[pending_calls.back()]);
  }

  [[nodiscard]] const Stream& get_stream(StreamKind stream_kind) const {
    return streams_[static_cast<size_t>(stream_kind)];
  }

  void launch_call(size_t index) const {
    const BoundCall& call = calls_[index];
    const Stream& stream = get_stream(call.stream_kind);
    const TraceRange range(call.label.c_str());
    if (call.stream_kind != StreamKind::main) {
      get_stream(StreamKind::main).record_event(fork_event_);
      stream.wait_event(fork_event_);
    }
    wait_for_dependencies(index, stream);
    with_error_context(call.label, [&] { call.launch(stream); });
    if (const auto completion = completion_events_.find(index); completion != completion_events_.end())
      stream.record_event(completion->second);
  }

  void wait_for_dependencies(size_t index, const Stream& stream) const {
    for (auto [join, end] = join_events_.equal_range(index); join != end; ++join) stream.wait_event(join->second);
  }

  std::vector<BoundCall> calls_;
  Streams streams_;
  Event fork_event_;
  std::map<size_t, Event> completion_events_;  // keyed by the index of the call that records the event
  std::multimap<size_t, Event> join_events_;   // keyed by the index of the call that waits for the event
};

}  // namespace

bool MemoryAccessSet::conflicts_with(const MemoryAccessSet& other) const {
  return has_overlap(written, other.accessed) || has_overlap(accessed, other.written);
}

Runnable schedule_calls(std::vector<BoundCall> calls, const Streams& streams) {
  return StreamScheduler(std::move(calls), streams);
}

}  // namespace kiln::cuda
