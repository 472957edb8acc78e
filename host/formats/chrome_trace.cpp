#include "formats/chrome_trace.hpp"

#include "base/json.hpp"

namespace kiln {

std::string serialize_trace_tracks(const std::vector<TraceTrack>& tracks) {
  OrderedJson trace_events = OrderedJson::array();
  for (size_t track_id = 0; track_id < tracks.size(); ++track_id) {
    trace_events.push_back({{"ph", "M"},
                            {"name", "thread_name"},
                            {"pid", 1},
                            {"tid", track_id},
                            {"args", {{"name", tracks[track_id].title}}}});
    for (const auto& [name, start_microseconds, duration_microseconds, category, operands] : tracks[track_id].events) {
      trace_events.push_back({{"ph", "X"},
                              {"name", name},
                              {"pid", 1},
                              {"tid", track_id},
                              {"ts", start_microseconds},
                              {"dur", duration_microseconds}});
      if (!category.empty()) trace_events.back()["cat"] = category;
      if (!operands.empty()) trace_events.back()["args"] = {{"operands", operands}};
    }
  }
  return serialize_json({{"traceEvents", trace_events}}, -1);
}

}  // namespace kiln
