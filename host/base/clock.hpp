#pragma once

#include <chrono>

namespace kiln {

class Stopwatch {
 public:
  [[nodiscard]] double get_elapsed_seconds() const {
    return std::chrono::duration<double>(Clock::now() - start_).count();
  }

  /// Restarts the stopwatch, and returns the seconds that had elapsed.
  double restart() {
    const double elapsed = get_elapsed_seconds();
    start_ = Clock::now();
    return elapsed;
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// Returns the seconds since the process started, including the time before `main`.
double get_process_uptime_seconds();

}  // namespace kiln
