#pragma once

#include "kernel_tools/op_cases.hpp"
#include "runtime/device.hpp"

namespace kiln {

/// Returns the median duration of `timed_case` in seconds, on random data with a cold cache, after running it for about
/// `warmup_seconds`.
double time_case(const Device& device, const OpCase& timed_case, double warmup_seconds);

/// The device's measured peak throughput (on a large GEMM) and memory bandwidth (on a large read).
struct Roofline {
  double flops_per_second = 0;
  double bytes_per_second = 0;

  /// Returns the roofline lower bound on the duration of `op`.
  [[nodiscard]] double get_min_seconds(const Op& op) const;
};

Roofline measure_roofline(const Device& device);

}  // namespace kiln
