#include "bench/train_benchmark.hpp"

#include <cmath>
#include <limits>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/statistics.hpp"
#include "cuda/timeline.hpp"
#include "formats/chrome_trace.hpp"

namespace kiln {
namespace {

std::string format_chrome_trace(const std::vector<cuda::TimedCall>& calls) {
  std::vector<TraceTrack> tracks = {{"main"}, {"side"}, {"exchange"}};
  for (const auto& [label, phase, stream_kind, start_seconds, end_seconds] : calls) {
    tracks[static_cast<size_t>(stream_kind)].events.push_back(
        {label, 1e6 * start_seconds, 1e6 * (end_seconds - start_seconds), get_name(phase)});
  }
  return serialize_trace_tracks(tracks);
}

}  // namespace

Batch make_random_batch(const BatchShape& batch_shape, i64 vocab_size, u64 rng_key) {
  Batch batch{batch_shape.seq_len};
  std::vector<i32> tokens(batch_shape.seq_len + 1);
  for (i64 sequence_index = 0, rng_counter = 0; sequence_index < batch_shape.batch_size; ++sequence_index) {
    for (i32& token : tokens) token = static_cast<i32>(random_bits(rng_key, rng_counter++) % vocab_size);
    batch.append_sequence(tokens);
  }
  return batch;
}

OptimizerSettings make_benchmark_optimizer_settings(OptimizerKind optimizer_kind) {
  return {
      .learning_rate = 1e-4, .lr_schedule = LrSchedule::constant, .kind = optimizer_kind, .muon_learning_rate = 1e-3};
}

TrainingBenchmarkResult benchmark_training(const Device& device, const Model& model, const BatchShape& batch_shape,
                                           double duration_seconds, const fs::path& trace_path,
                                           OptimizerKind optimizer_kind) {
  cuda::CudaBackend* const traced_backend = trace_path.empty() ? nullptr : &device.get_cuda_backend("--trace");
  Trainer trainer(device, model, batch_shape, make_benchmark_optimizer_settings(optimizer_kind), 1);
  ProcessGroup& process_group = *device.process_group;
  const auto get_batch = [&](i64 step) {
    return make_random_batch({process_group.get_shard(batch_shape.batch_size).count, batch_shape.seq_len},
                             model.config.vocab_size, random_bits(process_group.get_rank(), step));
  };
  const auto run_one_step = [&] { trainer.run_steps(1, 1, get_batch, [](const StepResult&) { return true; }); };
  run_one_step();
  TrainingBenchmarkResult benchmark{.first_step_seconds = get_process_uptime_seconds(),
                                    .planned_memory_bytes = trainer.get_executable().get_plan().get_total_bytes(),
                                    .sent_bytes = trainer.get_program().count_bytes_sent()};

  const i64 first_timed_step = device.is_gpu() ? 7 : 3;
  std::vector<double> step_durations;
  double total_seconds = 0;
  trainer.run_steps(2, std::numeric_limits<i64>::max(), get_batch, [&](const StepResult& result) {
    if (!std::isfinite(result.gradient_norm))
      throw_runtime_error("step {} has a non-finite gradient norm, so its timing is invalid", result.step);
    if (result.step >= first_timed_step) total_seconds += step_durations.emplace_back(result.duration_seconds);
    return step_durations.empty() || total_seconds < duration_seconds;
  });
  benchmark.timed_step_count = std::ssize(step_durations);
  benchmark.step_ms = 1e3 * compute_median(step_durations);
  benchmark.tokens_per_second =
      static_cast<double>(batch_shape.batch_size * batch_shape.seq_len) / compute_median(step_durations);
  if (traced_backend == nullptr) return benchmark;
  const std::vector<cuda::TimedCall> calls =
      traced_backend->trace_calls([&] { trainer.rebind_kernels(); }, run_one_step);
  if (process_group.is_root()) write_file(trace_path, format_chrome_trace(calls));
  return benchmark;
}

}  // namespace kiln
