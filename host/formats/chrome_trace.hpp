// Chrome's Trace Event format, which Perfetto can open.
#pragma once

#include <string>
#include <vector>

namespace kiln {

struct TraceEvent {
  std::string name;
  double start_microseconds = 0;
  double duration_microseconds = 0;
  std::string category, operands;  // optional
};

struct TraceTrack {
  std::string title;
  std::vector<TraceEvent> events;
};

std::string serialize_trace_tracks(const std::vector<TraceTrack>& tracks);

}  // namespace kiln
