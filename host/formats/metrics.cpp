#include "formats/metrics.hpp"

#include <unistd.h>

#include <cmath>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

constexpr i64 kMaxStep = std::numeric_limits<i64>::max();

double get_number(const Json& line, const char* key) {
  const auto value = line.find(key);
  if (value == line.end() || value->is_null()) return std::nan("");
  if (!value->is_number()) throw_invalid_input("{} is {}; expected a number", key, format_json_value(*value));
  return *value;
}

i64 get_count(const Json& line, const char* key, i64 min_value) {
  const double number = get_number(line, key);
  const double count = std::isnan(number) ? 0 : number;
  if (count < static_cast<double>(min_value) || count > 1e18)
    throw_invalid_input("{} must be an integer >= {}", key, min_value);
  return static_cast<i64>(count);
}

std::string get_string(const Json& line, const char* key) {
  if (!line.contains(key) || !line[key].is_string()) throw_invalid_input("{} must be a string", key);
  return line[key];
}

/// Calls `callback` for each line with step <= `last_step`. Returns the end offset of the last such line, excluding its
/// newline.
size_t read_lines(const fs::path& path, i64 last_step, const std::function<void(i64, const Json&)>& callback) {
  if (!fs::exists(path)) return 0;
  const MappedFile file(path);
  const std::string_view bytes = file.get_bytes();
  with_error_context(path.string(), [&] { reject_utf16(bytes); });
  size_t end_offset = 0;
  i64 step = 0;
  std::string_view remaining = bytes;
  for (size_t line_number = 1; !remaining.empty() && step < last_step; ++line_number) {
    const std::string_view text = consume_line(remaining);
    const size_t line_end = text.end() - bytes.begin();
    if (is_blank(text)) continue;
    if (line_end == bytes.size() && !Json::accept(text)) break;
    with_error_context(fmt::format("{}:{}", path.string(), line_number), [&] {
      const Json line = parse_json_object(text);
      step = get_count(line, "step", 1);
      if (step <= last_step) callback(step, line);
    });
    if (step <= last_step) end_offset = line_end;
  }
  return end_offset;
}

}  // namespace

bool StepMetrics::is_skipped() const { return !std::isfinite(loss) || !std::isfinite(gradient_norm); }

void read_metrics(const fs::path& path, const std::function<void(const StepMetrics&)>& callback) {
  read_lines(path, kMaxStep, [&](i64 step, const Json& line) {
    callback(
        {.step = step,
         .loss = get_number(line, "loss"),
         .learning_rate = get_number(line, "lr"),
         .gradient_norm = get_number(line, "grad_norm"),
         .batch_size = get_count(line, "batch", 0),
         .cumulative_token_count = get_count(line, "tokens", 0),
         .tokens_per_second = get_number(line, "tokens_per_s"),
         .elapsed_seconds = get_number(line, "elapsed_s"),
         .validation_loss = line.contains("val_loss") ? std::optional(get_number(line, "val_loss")) : std::nullopt});
  });
}

void read_samples(const fs::path& path, const std::function<void(const Sample&)>& callback) {
  read_lines(path, kMaxStep, [&](i64 step, const Json& line) {
    callback({step, get_string(line, "prompt"), get_string(line, "text")});
  });
}

StepLog::StepLog(fs::path path, i64 step)
    : path_(std::move(path)), file_(std::fopen(path_.c_str(), "ae"), std::fclose) {
  check_io_result(file_ != nullptr);
  const size_t retained_bytes = read_lines(path_, step, [](i64, const Json&) {});
  check_io_result(ftruncate(fileno(file_.get()), static_cast<off_t>(retained_bytes)) == 0);
  if (retained_bytes > 0) append_line("");
}

void StepLog::write(const StepMetrics& metrics) {
  const auto round_to_float = [](double value) { return to_shortest_double(static_cast<float>(value)); };
  OrderedJson line = {{"step", metrics.step},
                      {"loss", round_to_float(metrics.loss)},
                      {"lr", round_to_float(metrics.learning_rate)},
                      {"grad_norm", round_to_float(metrics.gradient_norm)},
                      {"batch", metrics.batch_size},
                      {"tokens", metrics.cumulative_token_count},
                      {"tokens_per_s", round_to_float(metrics.tokens_per_second)},
                      {"elapsed_s", std::round(metrics.elapsed_seconds * 1e6) / 1e6}};
  if (metrics.fp8_retries) {
    line["fp8_repeats"] = metrics.fp8_retries->retry_count;
    line["fp8_saturated"] = metrics.fp8_retries->saturated_count;
  }
  if (metrics.validation_loss) line["val_loss"] = round_to_float(*metrics.validation_loss);
  if (metrics.is_skipped()) line["skipped"] = true;
  append_line(serialize_json(line, -1));
}

void StepLog::write(const Sample& sample) {
  append_line(serialize_json({{"step", sample.step}, {"prompt", sample.prompt}, {"text", sample.text}}, -1));
}

void StepLog::sync() const { check_io_result(fsync(fileno(file_.get())) == 0); }

void StepLog::append_line(const std::string& line) {
  check_io_result(std::fputs((line + '\n').c_str(), file_.get()) >= 0 && std::fflush(file_.get()) == 0);
}

void StepLog::check_io_result(bool succeeded) const {
  if (!succeeded) throw_runtime_error("cannot write {}: {}", path_.string(), get_errno_message());
}

}  // namespace kiln
