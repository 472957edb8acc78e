#pragma once

#include "formats/metrics.hpp"

namespace kiln {

/// Writes a new TensorBoard event file in `directory`.
class EventFile {
 public:
  /// `elapsed_seconds` is the run's elapsed time so far. It is used to compute the wall time of earlier steps.
  EventFile(const fs::path& directory, double elapsed_seconds);

  void write(const StepMetrics& metrics);

 private:
  void write_record(const std::string& event);

  double start_time_;  // Unix time in seconds
  OutputFile file_;
};

}  // namespace kiln
