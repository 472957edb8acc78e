#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

namespace kiln {

/// `values` must not be empty.
inline double compute_median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Accumulates the difference between actual and expected values.
struct ErrorStatistics {
  double max_abs_error = 0;
  double max_abs_expected = 0;
  double error_square_sum = 0;
  double expected_square_sum = 0;

  void add_value(double actual, double expected) {
    const double error = actual - expected;
    merge({std::abs(error), std::abs(expected), error * error, expected * expected});
  }

  void merge(const ErrorStatistics& other) {
    max_abs_error = std::max(max_abs_error, other.max_abs_error);
    max_abs_expected = std::max(max_abs_expected, other.max_abs_expected);
    error_square_sum += other.error_square_sum;
    expected_square_sum += other.expected_square_sum;
  }

  /// Returns the relative L2 error, ||actual - expected|| / ||expected||, or NaN if any value was NaN.
  [[nodiscard]] double get_relative_error() const {
    return error_square_sum == 0 ? 0 : std::sqrt(error_square_sum / expected_square_sum);
  }
};

/// `actual` must have at least as many values as `expected`.
inline ErrorStatistics compare_values(std::span<const float> actual, std::span<const float> expected) {
  ErrorStatistics statistics;
  for (size_t i = 0; i < expected.size(); ++i) statistics.add_value(actual[i], expected[i]);
  return statistics;
}

}  // namespace kiln
