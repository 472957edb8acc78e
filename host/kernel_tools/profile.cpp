#include "kernel_tools/profile.hpp"

#include <cmath>
#include <limits>

#include "base/statistics.hpp"
#include "bench/train_benchmark.hpp"
#include "formats/chrome_trace.hpp"

namespace kiln {
namespace {

constexpr double kMeasurementSeconds = 1;

/// Trains for kMeasurementSeconds and at least 3 steps. Returns the median step time of the second half, in seconds.
double time_steps(Trainer& trainer, const Model& model, const BatchShape& shape) {
  std::vector<double> seconds;
  double total_seconds = 0;
  trainer.run_steps(
      1, std::numeric_limits<i64>::max(),
      [&](i64 step) { return make_random_batch(shape, model.config.vocab_size, step); },
      [&](const StepResult& result) {
        total_seconds += seconds.emplace_back(result.duration_seconds);
        return total_seconds < kMeasurementSeconds || seconds.size() < 3;
      });
  return compute_median({seconds.begin() + std::ssize(seconds) / 2, seconds.end()});
}

}  // namespace

Profile profile_training_step(const Device& device, const Model& model, const BatchShape& shape,
                              OptimizerKind optimizer_kind) {
  Profile profile{.roofline = measure_roofline(device)};
  Trainer trainer(device, model, shape, make_benchmark_optimizer_settings(optimizer_kind), 1);
  const i64 micro_batch_count = ceil_div(shape.batch_size, trainer.get_program().batch_inputs.batch_size);
  const std::vector<OpCase> cases = make_training_step_cases(trainer.get_program(), device, micro_batch_count);
  const auto planned_variants =
      get_selected_variants(trainer.get_executable().get_program(), trainer.get_executable().get_plan());
  std::vector<std::vector<SelectedVariant>> variant_lists;
  for (const GraphId graph_id : trainer.get_program().get_training_step_graphs(micro_batch_count)) {
    for (const SelectedVariant& selected_variant : planned_variants[graph_id.get_index()])
      variant_lists.push_back({selected_variant});
  }
  const std::vector<Runnable> step_runnables = trainer.get_executable().bind_ops(variant_lists);

  profile.step_seconds = time_steps(trainer, model, shape);
  const i64 repeat_count = std::clamp<i64>(std::lround(kMeasurementSeconds / profile.step_seconds), 2, 10);
  std::vector<Runnable> runnables;
  for (i64 i = 0; i < repeat_count; ++i)
    runnables.insert(runnables.end(), step_runnables.begin(), step_runnables.end());
  const std::vector<double> seconds = device.backend->measure_seconds(runnables);
  for (size_t op_index = 0; op_index < cases.size(); ++op_index) {
    std::vector<double> samples;
    for (i64 i = repeat_count / 2; i < repeat_count; ++i) samples.push_back(seconds[i * cases.size() + op_index]);
    profile.ops.push_back({cases[op_index], compute_median(samples)});
  }
  return profile;
}

std::string format_chrome_trace(const Profile& profile) {
  std::vector<TraceTrack> tracks = {{"phases"}, {"layers"}, {"ops"}};
  i64 time_ns = 0;  // adjacent events are 1 ns apart, so that they never appear to overlap
  for (const TimedCase& op : profile.ops) {
    const double start = static_cast<double>(time_ns) / 1e3;
    time_ns += std::lround(op.seconds * 1e9);
    const double end = std::max(static_cast<double>(time_ns - 1) / 1e3, start);
    const auto extend_track = [&](std::vector<TraceEvent>& events, const std::string& name) {
      if (events.empty() || events.back().name != name) events.push_back({name, start});
      events.back().duration_microseconds = end - events.back().start_microseconds;
    };
    extend_track(tracks[0].events, get_name(op.node.phase));
    extend_track(tracks[1].events, get_layer_name(op.node));
    tracks[2].events.push_back(
        {op.node.label + " " + op.get_name(), start, end - start, "", format_operands(op.node.op)});
  }
  return serialize_trace_tracks(tracks);
}

std::string get_layer_name(const OpNode& node) {
  if (node.phase == Phase::update) return "optimizer";
  return node.label.starts_with("h.") ? node.label.substr(0, node.label.find('.', 2)) : node.label;
}

}  // namespace kiln
