#include "report/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace kiln {
namespace {

constexpr double kWidth = 560;
constexpr double kHeight = 300;
constexpr double kLeft = 60;
constexpr double kRight = kWidth - 20;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 42;
constexpr i64 kMaxPoints = 400;
constexpr i64 kMaxMarkers = 60;
constexpr double kMaxMagnitude = 1e100;

struct Axis {
  double start_pixel, end_pixel;  // SVG coordinates of min_value and max_value.
  double min_value = std::numeric_limits<double>::infinity();
  double max_value = -std::numeric_limits<double>::infinity();
  bool is_logarithmic = false;

  void include_value(double value) {
    min_value = std::min(min_value, value);
    max_value = std::max(max_value, value);
  }

  void expand_degenerate_range() {
    if (max_value - min_value > std::max(1e-6 * std::abs(max_value), 1 / kMaxMagnitude)) return;
    const double margin = std::abs(max_value) > 1 / kMaxMagnitude ? std::abs(max_value) / 10 : 1;
    min_value -= margin;
    max_value += margin;
  }

  [[nodiscard]] double to_pixel(double value) const {
    const double fraction = is_logarithmic ? std::log(value / min_value) / std::log(max_value / min_value)
                                           : (value - min_value) / (max_value - min_value);
    return start_pixel + fraction * (end_pixel - start_pixel);
  }

  [[nodiscard]] std::vector<double> compute_ticks() const {
    return is_logarithmic ? compute_log_ticks() : compute_linear_ticks();
  }

 private:
  [[nodiscard]] std::vector<double> compute_linear_ticks() const {
    const double min_spacing = (max_value - min_value) / 7;
    const double power_of_ten = std::pow(10, std::floor(std::log10(min_spacing)));
    const double spacing = power_of_ten * (min_spacing <= 2 * power_of_ten   ? 2
                                           : min_spacing <= 5 * power_of_ten ? 5
                                                                             : 10);
    std::vector<double> ticks;
    for (i64 i = std::lround(std::ceil(min_value / spacing)); static_cast<double>(i) <= max_value / spacing + 1e-9;
         ++i) {
      ticks.push_back(static_cast<double>(i) * spacing);
    }
    return ticks;
  }

  [[nodiscard]] std::vector<double> compute_log_ticks() const {
    const double decades = std::log10(max_value / min_value);
    const auto factors = decades > 3     ? std::vector{1}
                         : decades > 1.2 ? std::vector{1, 2, 5}
                                         : std::vector{1, 2, 3, 5, 7};
    std::vector<double> ticks;
    for (i64 exponent = std::lround(std::floor(std::log10(min_value))); std::pow(10, exponent) <= max_value;
         exponent += std::lround(std::ceil(decades / 8))) {
      for (const int factor : factors) {
        if (const double value = factor * std::pow(10, exponent); value >= min_value && value <= max_value)
          ticks.push_back(value);
      }
    }
    return ticks;
  }
};

std::string format_number(double value) {
  for (const auto& [unit, suffix] : {std::pair{1e12, 'T'}, {1e9, 'B'}, {1e6, 'M'}, {1e3, 'k'}}) {
    if (value >= unit && value < 1e3 * unit) return fmt::format("{:.5g}{}", value / unit, suffix);
  }
  return fmt::format("{:.5g}", value);
}

std::string render_axes(const Axis& x, const Axis& y, const std::string& x_label) {
  std::string svg;
  for (const double tick : y.compute_ticks()) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)", kLeft,
        y.to_pixel(tick), kRight, kLeft - 6, y.to_pixel(tick) + 4, format_number(tick));
  }
  for (const double tick : x.compute_ticks()) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4}</text>)",
        x.to_pixel(tick), kTop, kBottom, kBottom + 17, format_number(tick));
  }
  return svg + fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + kRight) / 2, kHeight - 6,
                           x_label);
}

std::string render_curve(const Curve& curve, const Axis& x, const Axis& y) {
  const std::vector<DataPoint>& points = curve.points;
  const i64 bucket_size = std::max<i64>(ceil_div(std::ssize(points), kMaxPoints), 1);
  const bool show_markers = std::ssize(points) <= (curve.has_markers ? kMaxMarkers : 1);
  std::string mean_points;
  std::string upper_points;
  std::string lower_points;
  std::string markers;
  for (i64 bucket_start = 0; bucket_start < std::ssize(points); bucket_start += bucket_size) {
    const i64 point_count = std::min(bucket_size, std::ssize(points) - bucket_start);
    DataPoint mean{0, 0};
    Axis range{};
    for (i64 i = bucket_start; i < bucket_start + point_count; ++i) {
      mean.x += points[i].x / static_cast<double>(point_count);
      mean.y += points[i].y / static_cast<double>(point_count);
      range.include_value(points[i].y);
    }
    const auto format_point = [&](double value) {
      return fmt::format("{:.1f},{:.1f} ", x.to_pixel(mean.x), y.to_pixel(value));
    };
    mean_points += format_point(mean.y);
    upper_points += format_point(range.max_value);
    lower_points.insert(0, format_point(range.min_value));
    if (show_markers) {
      markers += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>{:.5g} at {}</title></circle>)",
                             x.to_pixel(mean.x), y.to_pixel(mean.y), mean.y, format_number(mean.x));
    }
  }
  return fmt::format(R"(<g class="c{}">{}<polyline{} points="{}"/>{}</g>)", curve.color_index,
                     bucket_size > 1 ? fmt::format(R"(<polygon points="{}{}"/>)", upper_points, lower_points) : "",
                     curve.has_markers ? R"( class="marked")" : "", mean_points, markers);
}

}  // namespace

std::string render_chart(const std::vector<Curve>& curves, const std::string& x_label, bool allow_log_scale) {
  std::vector<Curve> finite_curves = curves;
  Axis x{kLeft, kRight};
  Axis y{kBottom, kTop};
  x.include_value(0);
  for (Curve& curve : finite_curves) {
    std::erase_if(curve.points,
                  [](const DataPoint& point) { return !(std::abs(point.x) + std::abs(point.y) < kMaxMagnitude); });
    for (const DataPoint& point : curve.points) {
      x.include_value(point.x);
      y.include_value(point.y);
    }
  }
  if (y.min_value > y.max_value) return "<p>No values.</p>";
  y.is_logarithmic = allow_log_scale && y.min_value > 1 / kMaxMagnitude && y.max_value > 4 * y.min_value;
  if (!allow_log_scale) y.include_value(0);
  x.expand_degenerate_range();
  y.expand_degenerate_range();

  std::string svg =
      fmt::format(R"(<svg viewBox="0 0 {} {}" role="img">)", kWidth, kHeight) + render_axes(x, y, x_label);
  for (const Curve& curve : finite_curves) svg += render_curve(curve, x, y);
  return svg + "</svg>";
}

}  // namespace kiln
