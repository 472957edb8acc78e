#pragma once

#include <string>
#include <vector>

#include "abi/common.h"

namespace kiln {

struct DataPoint {
  double x, y;
};

struct Curve {
  size_t color_index = 0;  // Selects the CSS class: c0, c1 and so on.
  std::vector<DataPoint> points;
  bool has_markers = false;  // Renders a dashed line with a marker at each point.
};

/// Returns an SVG line chart. Non-finite points are omitted. A long curve is downsampled into buckets, each shown as
/// its mean and min-max range, so that spikes stay visible. If `allow_log_scale` is set and the y values span more than
/// a factor of 4, the y axis is logarithmic.
std::string render_chart(const std::vector<Curve>& curves, const std::string& x_label, bool allow_log_scale);

}  // namespace kiln
