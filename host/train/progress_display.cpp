#include "train/progress_display.hpp"

#include <fmt/ranges.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

constexpr double kBarRefreshSeconds = 0.1;
constexpr double kMinLogIntervalSeconds = 2;
constexpr double kMaxLogIntervalSeconds = 60;
constexpr i64 kMaxBarWidth = 40;
constexpr const char* kAnsiEraseBelow = "\r\x1b[J";
constexpr const char* kAnsiCursorUp = "\r\x1b[A";

constexpr std::pair<std::string_view, double> kPeakTeraflops[] = {{"B200", 2250},
                                                                  {"H200", 989},
                                                                  {"H200 NVL", 835},
                                                                  {"H100 80GB HBM3", 989},
                                                                  {"H100 NVL", 835},
                                                                  {"H100 PCIe", 756},
                                                                  {"A100-SXM4-40GB", 312},
                                                                  {"A100-SXM4-80GB", 312},
                                                                  {"A100-PCIE-40GB", 312},
                                                                  {"A100 80GB PCIe", 312},
                                                                  {"L40S", 362},
                                                                  {"L4", 121},
                                                                  {"A40", 150},
                                                                  {"A10", 125},
                                                                  {"GeForce RTX 3090", 71},
                                                                  {"GeForce RTX 4090", 165}};

/// Returns the throughput of all ranks at the GPU's peak FLOP/s. Only for bf16 on a GPU in kPeakTeraflops.
std::optional<double> compute_peak_tokens_per_second(const Device& device, const TrainingProgram& training_program) {
  const auto peak_flops = find_peak_flops(device.name);
  if (!peak_flops || device.get_precision_name() != "bf16") return std::nullopt;
  double micro_step_flops = 0;
  for (const OpNode& node : training_program.program.get_graph(training_program.first_micro_step).nodes)
    micro_step_flops += count_flops(node.op);
  return *peak_flops / micro_step_flops *
         static_cast<double>(device.data_parallel_config.world_size * training_program.batch_inputs.batch_size *
                             training_program.batch_inputs.seq_len);
}

bool is_stderr_terminal() { return isatty(STDERR_FILENO) != 0 && get_env("TERM") != "dumb"; }

i64 get_terminal_width() {
  winsize window_size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &window_size) == 0 && window_size.ws_col > 0 ? window_size.ws_col : 80;
}

std::string format_compact_count(double count) {
  if (count >= 1e6) return fmt::format("{:.2f}M", count / 1e6);
  return count >= 1e4 ? fmt::format("{:.0f}k", count / 1e3) : fmt::format("{:.0f}", count);
}

/// Joins as many leading `fields` as fit in `max_width` columns.
std::string join_fields(const std::vector<std::string>& fields, i64 max_width) {
  std::string text;
  for (const std::string& field : fields) {
    const std::string candidate = text.empty() ? field : fmt::format("{}  {}", text, field);
    if (std::ssize(candidate) > max_width) break;
    text = candidate;
  }
  return text;
}

std::string format_bar(double completed_fraction, i64 width) {
  const auto filled_width = static_cast<i64>(completed_fraction * static_cast<double>(width));
  return fmt::format("[{}{}]", std::string(filled_width, '#'), std::string(width - filled_width, '-'));
}

}  // namespace

ProgressDisplay::ProgressDisplay(const Device& device, const Trainer& trainer, i64 total_steps, i64 total_tokens)
    : total_steps_(total_steps),
      total_tokens_(total_tokens),
      seq_len_(trainer.get_program().batch_inputs.seq_len),
      memory_bytes_(trainer.get_executable().get_plan().get_total_bytes()),
      peak_tokens_per_second_(compute_peak_tokens_per_second(device, trainer.get_program())),
      is_terminal_(is_stderr_terminal()) {}

ProgressDisplay::~ProgressDisplay() {
  if (!bar_text_.empty()) std::fputs("\n\n", stderr);
}

void ProgressDisplay::log_step(const StepMetrics& metrics, i64 epoch) {
  timing_since_refresh_.token_count += metrics.batch_size * seq_len_;
  timing_since_refresh_.seconds += static_cast<double>(metrics.batch_size * seq_len_) / metrics.tokens_per_second;
  const double refresh_interval_seconds =
      is_terminal_ ? kBarRefreshSeconds
                   : std::clamp(metrics.elapsed_seconds / 60, kMinLogIntervalSeconds, kMaxLogIntervalSeconds);
  if (first_step_timing_ && metrics.step < total_steps_ && !metrics.validation_loss &&
      refresh_stopwatch_.get_elapsed_seconds() < refresh_interval_seconds)
    return;
  auto [progress_fields, metric_fields] = format_status_fields(metrics, epoch);
  if (is_terminal_) {
    const i64 max_width = get_terminal_width() - 1;  // A wrapped line could not be erased.
    const double completed_fraction =
        static_cast<double>(metrics.cumulative_token_count) / static_cast<double>(total_tokens_);
    progress_fields.insert(progress_fields.begin(),
                           format_bar(completed_fraction, std::min(max_width / 3, kMaxBarWidth)));
    bar_text_ = fmt::format("{}\n{}", join_fields(progress_fields, max_width), join_fields(metric_fields, max_width));
    render_bar();
  } else {
    log_info("step {}  {}", fmt::join(progress_fields, "  "), fmt::join(metric_fields, "  "));
  }
  if (!first_step_timing_) first_step_timing_ = {metrics.cumulative_token_count, metrics.elapsed_seconds};
  timing_since_refresh_ = {};
  refresh_stopwatch_.restart();
}

ProgressDisplay::StatusFields ProgressDisplay::format_status_fields(const StepMetrics& metrics, i64 epoch) const {
  const double tokens_per_second =
      static_cast<double>(timing_since_refresh_.token_count) / timing_since_refresh_.seconds;
  // The remaining time uses the average throughput since the first step, which includes validation and checkpoints.
  const double average_tokens_per_second =
      first_step_timing_ ? static_cast<double>(metrics.cumulative_token_count - first_step_timing_->token_count) /
                               (metrics.elapsed_seconds - first_step_timing_->seconds)
                         : tokens_per_second;
  StatusFields fields{
      .progress_fields = {fmt::format("{:>{}}/{}", metrics.step, std::to_string(total_steps_).size(), total_steps_),
                          format_duration(static_cast<double>(total_tokens_ - metrics.cumulative_token_count) /
                                          average_tokens_per_second) +
                              " left",
                          fmt::format("epoch {}", epoch)},
      .metric_fields = {fmt::format("loss {:.4f}", metrics.loss), format_compact_count(tokens_per_second) + " tok/s"}};
  if (peak_tokens_per_second_) {
    fields.metric_fields.push_back(fmt::format("{:.0f}% of peak", 100 * tokens_per_second / *peak_tokens_per_second_));
  }
  fields.metric_fields.insert(fields.metric_fields.end(),
                              {fmt::format("batch size {}", metrics.batch_size), format_bytes(memory_bytes_),
                               fmt::format("lr {:.2e}", metrics.learning_rate)});
  return fields;
}

void ProgressDisplay::log_validation(const TrainingProgress& progress) {
  std::string status = "new best";
  if (progress.evals_without_improvement > 0)
    status = "no improvement for " + pluralize(progress.evals_without_improvement, "evaluation");
  if (progress.evals_without_improvement > 0 && progress.best_validation_loss) {
    status += fmt::format("; the best is {:.4f}, at step {}", *progress.best_validation_loss, progress.best_step);
  }
  log_message(fmt::format("validation loss {:.4f} at step {}: {}", progress.validation_loss.value_or(0), progress.step,
                          status));
}

void ProgressDisplay::log_sample(const Sample& sample) {
  std::string text = "  | ";
  for (const char character : sample.prompt + sample.text) {
    // Escape control characters in generated text, which the terminal would interpret.
    const bool is_printable = character == '\t' || std::iscntrl(static_cast<unsigned char>(character)) == 0;
    text += character == '\n' ? "\n  | "
            : is_printable    ? std::string(1, character)
                              : fmt::format("\\x{:02x}", int{character});
  }
  log_message(fmt::format("sample at step {}:\n{}", sample.step, text));
}

void ProgressDisplay::log_message(const std::string& message) {
  log_info("{}{}", bar_text_.empty() ? "" : kAnsiEraseBelow, message);
  if (!bar_text_.empty()) render_bar();
}

/// Leaves the cursor at the start of the bar, so that other output overwrites the bar instead of following it.
void ProgressDisplay::render_bar() const { std::fputs((kAnsiEraseBelow + bar_text_ + kAnsiCursorUp).c_str(), stderr); }

const char* get_stop_message() {
  static const std::string message = fmt::format("{}stopping after this step; Ctrl-C again quits without saving\n",
                                                 is_stderr_terminal() ? kAnsiEraseBelow : "");
  return message.c_str();
}

std::optional<double> find_peak_flops(std::string_view device_name) {
  for (const auto& [gpu_name, teraflops] : kPeakTeraflops) {
    if (device_name.ends_with(fmt::format("(NVIDIA {})", gpu_name))) return teraflops * 1e12;
  }
  return std::nullopt;
}

}  // namespace kiln
