#include "report/report.hpp"

#include <fmt/ranges.h>

#include <cmath>
#include <deque>
#include <set>

#include "base/error.hpp"
#include "base/statistics.hpp"
#include "base/text.hpp"
#include "checkpoint/run_directory.hpp"
#include "data/data_files.hpp"
#include "report/chart.hpp"

namespace kiln {
namespace {

constexpr size_t kColorCount = 8;

constexpr std::string_view kHtmlHead = R"(
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>kiln report</title>
<style>
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 76rem; margin: 1.5rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.05rem; margin: 1.5rem 0 .4rem }
small { font-weight: normal; opacity: .7 }
summary { cursor: pointer; margin-top: 1rem; font-weight: bold }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; border-bottom: 1px solid #8884 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); column-gap: 2rem }
svg text { font-size: 12px; fill: currentColor; opacity: .75 }
.grid { stroke: #8883 }
polyline { fill: none; stroke: currentColor; stroke-width: 1.4; stroke-linejoin: round }
polygon { fill: currentColor; opacity: .2 }
circle { fill: currentColor }
.marked { stroke-dasharray: 5 4; stroke-width: 2 }
svg:has(.marked) polyline:not(.marked) { opacity: .5 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8881; padding: .6rem; margin: .2rem 0 .8rem }
.c0 { color: #2f7ed8 } .c1 { color: #e8710a } .c2 { color: #12a06b } .c3 { color: #d63b6e }
.c4 { color: #8e62d6 } .c5 { color: #b8950b } .c6 { color: #16a3b8 } .c7 { color: #85807a }
</style>
<h1>kiln report</h1>
)";

struct LoggedRun {
  std::string title;  // HTML-escaped.
  std::vector<StepMetrics> steps;
  std::deque<Sample> samples;  // Newest first.
  OptionValues options;
};

std::string escape_html(std::string_view text) {
  std::string html;
  for (const char character : text) {
    const bool is_markup = std::string_view("<>&\"'\0", 6).find(character) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", int{character}) : std::string(1, character);
  }
  return html;
}

LoggedRun read_logged_run(const fs::path& directory, size_t color_index) {
  if (!fs::exists(directory / kMetricsFileName)) {
    throw_invalid_input("{} contains no {}; specify a run directory written by `kiln train`", directory.string(),
                        kMetricsFileName);
  }
  LoggedRun run{
      fmt::format(R"(<span class="c{}">&#9632;</span>&nbsp;{})", color_index, escape_html(directory.string()))};
  read_metrics(directory / kMetricsFileName, [&](const StepMetrics& metrics) { run.steps.push_back(metrics); });
  if (run.steps.empty()) throw_invalid_input("{} contains no steps yet", (directory / kMetricsFileName).string());
  read_samples(directory / kSamplesFileName, [&](const Sample& sample) { run.samples.push_front(sample); });
  if (fs::exists(directory / kRunFileName)) run.options = read_run_state(directory / kRunFileName).options;
  return run;
}

std::string render_table(const std::vector<std::string>& headings, const std::vector<std::vector<std::string>>& rows) {
  std::string html = fmt::format("<div class=\"wide\"><table>\n<tr><th>{}\n", fmt::join(headings, "<th>"));
  for (const auto& cells : rows) html += fmt::format("<tr><td>{}\n", fmt::join(cells, "<td>"));
  return html + "</table></div>\n";
}

std::vector<std::string> format_summary_row(const LoggedRun& run) {
  double best_loss = std::numeric_limits<double>::infinity();
  std::string best_loss_text = "none";
  std::vector<double> throughputs;
  i64 skipped_step_count = 0;
  for (const StepMetrics& metrics : run.steps) {
    if (metrics.validation_loss.value_or(best_loss) < best_loss) {
      best_loss = *metrics.validation_loss;
      best_loss_text = fmt::format("{:.4f} at step {}", best_loss, format_count(metrics.step));
    }
    if (std::isfinite(metrics.tokens_per_second)) throughputs.push_back(metrics.tokens_per_second);
    skipped_step_count += metrics.is_skipped() ? 1 : 0;
  }
  const StepMetrics& last_metrics = run.steps.back();
  return {run.title,
          format_count(last_metrics.step),
          format_count(last_metrics.cumulative_token_count),
          fmt::format("{:.4f}", last_metrics.loss),
          best_loss_text,
          throughputs.empty() ? "" : format_count(std::lround(compute_median(throughputs))),
          std::isfinite(last_metrics.elapsed_seconds) ? format_duration(last_metrics.elapsed_seconds) : "",
          format_count(skipped_step_count)};
}

std::string render_charts(const std::vector<LoggedRun>& runs, const std::string& x_axis) {
  const auto get_x_value = [&](const StepMetrics& metrics) {
    return x_axis == "seconds" ? metrics.elapsed_seconds
                               : static_cast<double>(x_axis == "step" ? metrics.step : metrics.cumulative_token_count);
  };
  const auto render_metric_chart = [&](const char* title, double StepMetrics::*metric, bool allow_log_scale) {
    std::vector<Curve> curves;
    for (size_t i = 0; i < runs.size(); ++i) {
      Curve training{i % kColorCount};
      Curve validation{.color_index = i % kColorCount, .has_markers = true};
      for (const StepMetrics& metrics : runs[i].steps) {
        training.points.push_back({get_x_value(metrics), metrics.*metric});
        if (metrics.validation_loss) validation.points.push_back({get_x_value(metrics), *metrics.validation_loss});
      }
      curves.push_back(std::move(training));
      if (metric == &StepMetrics::loss) curves.push_back(std::move(validation));
    }
    return fmt::format("<section><h2>{}</h2>{}</section>\n", title, render_chart(curves, x_axis, allow_log_scale));
  };
  return "<div class=\"charts\">\n" +
         render_metric_chart("Loss <small>validation is dashed</small>", &StepMetrics::loss, true) +
         render_metric_chart("Learning rate", &StepMetrics::learning_rate, false) +
         render_metric_chart("Gradient norm <small>before clipping</small>", &StepMetrics::gradient_norm, true) +
         render_metric_chart("Tokens per second", &StepMetrics::tokens_per_second, false) + "</div>\n";
}

std::string render_settings(const std::vector<LoggedRun>& runs) {
  std::vector<std::string> headings = {"Option"};
  std::set<std::string> names;
  for (const LoggedRun& run : runs) {
    headings.push_back(run.title);
    for (const auto& option : run.options) names.insert(option.first);
  }
  std::vector<std::vector<std::string>> differing_rows;
  std::vector<std::vector<std::string>> common_rows;
  for (const std::string& name : names) {
    std::vector<std::string> row = {"--" + escape_html(name)};
    for (const LoggedRun& run : runs) {
      const auto it = run.options.find(name);
      row.push_back(it == run.options.end() ? "" : escape_html(fmt::format("{}", fmt::join(it->second, " "))));
    }
    if (std::equal(row.begin() + 2, row.end(), row.begin() + 1)) {
      common_rows.push_back({row[0], row[1]});
    } else {
      differing_rows.push_back(row);
    }
  }
  std::string html =
      differing_rows.empty() ? "" : "<h2>Settings that differ</h2>\n" + render_table(headings, differing_rows);
  if (common_rows.empty()) return html;
  return html + fmt::format("<details><summary>{}</summary>\n{}</details>\n",
                            runs.size() > 1 ? "Shared settings" : "Settings",
                            render_table({"Option", "Value"}, common_rows));
}

std::string render_samples(const LoggedRun& run) {
  if (run.samples.empty()) return {};
  std::string html = fmt::format("<details open><summary>Samples of {}</summary>\n", run.title);
  for (const Sample& sample : run.samples) {
    html += fmt::format("<small>step {}</small><pre><b>{}</b>{}</pre>\n", format_count(sample.step),
                        escape_html(sample.prompt), escape_html(sample.text));
  }
  return html + "</details>\n";
}

}  // namespace

std::string render_report_page(const std::vector<fs::path>& run_directories, const std::string& x_axis) {
  const std::vector<std::string> valid_axes = {"step", "tokens", "seconds"};
  if (std::find(valid_axes.begin(), valid_axes.end(), x_axis) == valid_axes.end())
    throw_invalid_input("--by is {}; {}", x_axis, format_suggestion(x_axis, valid_axes));
  std::vector<LoggedRun> runs;
  std::vector<std::vector<std::string>> summaries;
  for (const fs::path& directory : run_directories) {
    runs.push_back(read_logged_run(directory, runs.size() % kColorCount));
    summaries.push_back(format_summary_row(runs.back()));
  }
  std::string page(kReportSignature);
  page += kHtmlHead;
  page += render_table(
      {"Run", "Steps", "Tokens", "Last loss", "Best validation loss", "Median tokens/s", "Time", "Skipped steps"},
      summaries);
  page += render_charts(runs, x_axis) + render_settings(runs);
  for (const LoggedRun& run : runs) page += render_samples(run);
  return page + "</html>\n";
}

}  // namespace kiln
