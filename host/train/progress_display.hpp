#pragma once

#include "base/clock.hpp"
#include "checkpoint/run_state.hpp"
#include "formats/metrics.hpp"
#include "train/trainer.hpp"

namespace kiln {

/// Shows training progress on stderr: a progress bar on a terminal, and log lines otherwise.
class ProgressDisplay {
 public:
  ProgressDisplay(const Device& device, const Trainer& trainer, i64 total_steps, i64 total_tokens);
  ProgressDisplay(const ProgressDisplay&) = delete;
  ProgressDisplay& operator=(const ProgressDisplay&) = delete;
  ~ProgressDisplay();

  /// Records a step, and refreshes the display if the refresh interval has elapsed. `epoch` is 1-based.
  void log_step(const StepMetrics& metrics, i64 epoch);

  void log_validation(const TrainingProgress& progress);
  void log_sample(const Sample& sample);

  /// Prints `message` as a permanent line above the progress bar.
  void log_message(const std::string& message);

 private:
  /// The fields of the progress bar's two lines, in priority order, because a narrow terminal drops trailing fields.
  struct StatusFields {
    std::vector<std::string> progress_fields, metric_fields;
  };

  [[nodiscard]] StatusFields format_status_fields(const StepMetrics& metrics, i64 epoch) const;
  void render_bar() const;

  struct TokenTiming {
    i64 token_count = 0;
    double seconds = 0;
  };

  i64 total_steps_, total_tokens_, seq_len_;
  i64 memory_bytes_;
  std::optional<double> peak_tokens_per_second_;
  bool is_terminal_;
  std::string bar_text_;
  std::optional<TokenTiming> first_step_timing_;  // Cumulative totals at the end of this process's first step.
  TokenTiming timing_since_refresh_;              // Totals of the steps since the last refresh.
  Stopwatch refresh_stopwatch_;
};

/// Returns the message that replaces the progress bar as soon as Ctrl-C is pressed.
const char* get_stop_message();

/// Returns the GPU's peak dense bf16 FLOP/s from the vendor's data sheet, if known. `device_name` is the backend name.
std::optional<double> find_peak_flops(std::string_view device_name);

}  // namespace kiln
