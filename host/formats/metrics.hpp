// A run's logs, metrics.jsonl and samples.jsonl: one JSON object per line, in step order.
#pragma once

#include <cstdio>
#include <functional>
#include <memory>

#include "abi/common.h"
#include "base/os/files.hpp"

namespace kiln {

constexpr const char* kMetricsFileName = "metrics.jsonl";
constexpr const char* kSamplesFileName = "samples.jsonl";

/// How many times a step's forward and backward passes were rerun because of incorrect FP8 scales, and how many tensors
/// saturated.
struct Fp8RetryStats {
  i64 retry_count = 0;
  i64 saturated_count = 0;
};

/// One line of metrics.jsonl. Non-finite values are written as null; null or absent values are read as NaN.
struct StepMetrics {
  i64 step = 0;
  double loss = 0;
  double learning_rate = 0;
  double gradient_norm = 0;
  i64 batch_size = 0;
  i64 cumulative_token_count = 0;
  double tokens_per_second = 0;
  double elapsed_seconds = 0;
  std::optional<double> validation_loss;
  std::optional<Fp8RetryStats> fp8_retries;

  [[nodiscard]] bool is_skipped() const;
};

struct Sample {
  i64 step = 0;
  std::string prompt, text;
};

/// Calls `callback` for each record. A missing file is treated as empty; a last line truncated by a crash is ignored.
void read_metrics(const fs::path& path, const std::function<void(const StepMetrics&)>& callback);
void read_samples(const fs::path& path, const std::function<void(const Sample&)>& callback);

class StepLog {
 public:
  /// Opens the log for appending after `step`. Lines of later steps are removed, because they will be written again.
  StepLog(fs::path path, i64 step);

  void write(const StepMetrics& metrics);
  void write(const Sample& sample);

  /// Calls fsync on the log. Thread-safe.
  void sync() const;

 private:
  void append_line(const std::string& line);
  void check_io_result(bool succeeded) const;

  fs::path path_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

}  // namespace kiln
