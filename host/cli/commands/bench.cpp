#include "base/json.hpp"
#include "base/text.hpp"
#include "bench/generate_benchmark.hpp"
#include "bench/train_benchmark.hpp"
#include "cli/commands/commands.hpp"
#include "cli/distributed_options.hpp"
#include "cli/sampling_options.hpp"

namespace kiln::cli {
namespace {

struct BenchTrainOptions {
  std::string model = "gpt2-124m";
  BatchShape shape;
  double duration_seconds = 4;
  fs::path trace_path;
  LauncherSettings launch;
  DeviceSettings device;
  OptimizerKind optimizer_kind = OptimizerKind::adamw;
  bool json = false;
};

void print_training_result(const BenchTrainOptions& options, const Model& model, const BatchShape& shape,
                           const Device& device, const TrainingBenchmarkResult& speed) {
  if (options.json) {
    fmt::print("{}\n", serialize_json({{"device", device.name},
                                       {"model", model.name},
                                       {"batch", shape.batch_size},
                                       {"seq", shape.seq_len},
                                       {"ranks", device.data_parallel_config.world_size},
                                       {"sent_bytes", speed.sent_bytes},
                                       {"precision", device.get_precision_name()},
                                       {"step_ms", speed.step_ms},
                                       {"tokens_per_s", speed.tokens_per_second},
                                       {"first_step_s", speed.first_step_seconds},
                                       {"peak_gib", std::ldexp(speed.planned_memory_bytes, -30)}},
                                      -1));
    return;
  }
  fmt::print("{}, {} x {}: {:.2f} ms/step (median of {}), {} tokens/s, {}, time to first step {:.2f} s\n", model.name,
             shape.batch_size, shape.seq_len, speed.step_ms, speed.timed_step_count,
             format_count(std::lround(speed.tokens_per_second)), format_bytes(speed.planned_memory_bytes),
             speed.first_step_seconds);
}

void run_training_benchmark(const BenchTrainOptions& options) {
  run_distributed(options.launch, [&](ProcessGroup& process_group) {
    const Model model = process_group.run_local_rank_zero_first([&] { return open_model(options.model); });
    const BatchShape shape = options.shape.resolve_for_model(model.config);
    const Device device = open_device(options.device, process_group);
    const TrainingBenchmarkResult speed =
        benchmark_training(device, model, shape, options.duration_seconds, options.trace_path, options.optimizer_kind);
    if (process_group.is_root()) print_training_result(options, model, shape, device, speed);
  });
}

void add_train_subcommand(Command& bench) {
  Command& command = bench.add_subcommand("train", "Benchmark training steps: forward, backward and optimizer update",
                                          "kiln bench train --model gpt2-124m --batch 64 --seq 1024");
  auto& options = command.create_options<BenchTrainOptions>();
  add_model_option(command, options.model);
  add_shape_options(command, options.shape);
  command.add_number("--seconds", {0, 1e6}, "Measurement duration in seconds, excluding warmup",
                     options.duration_seconds);
  add_optimizer_option(command, options.optimizer_kind);
  command.add_path("--trace", "FILE", "Write a Perfetto trace of one additional step, with all CUDA streams",
                   options.trace_path);
  add_device_options(command, options.device);
  add_distributed_options(command, options.launch, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_training_benchmark(options); });
}

struct BenchGenerateOptions {
  std::string model = "gpt2-124m";
  GeneratorSettings generator{.decoding = {.sampling = {.temperature = 0}}, .batch_size = 1};
  i64 prompt_length = 1;
  double duration_seconds = 4;
  DeviceSettings device;
  bool json = false;
};

void run_generation_benchmark(const BenchGenerateOptions& options) {
  const Model model = open_model(options.model);
  const Device device = open_device(options.device);
  const i64 batch_size = options.generator.batch_size;
  const i64 new_token_count = options.generator.decoding.stop_criteria.max_new_tokens;
  const GenerationBenchmarkResult speed =
      benchmark_generation(device, model, options.generator, options.prompt_length, options.duration_seconds);
  if (options.json) {
    fmt::print("{}\n", serialize_json({{"device", device.name},
                                       {"model", model.name},
                                       {"batch", batch_size},
                                       {"prompt_tokens", options.prompt_length},
                                       {"tokens", new_token_count},
                                       {"precision", get_name(device.precision)},
                                       {"int8", device.int8},
                                       {"tokens_per_s", speed.tokens_per_second},
                                       {"prompt_ms", speed.prefill_ms},
                                       {"first_token_s", speed.first_token_seconds},
                                       {"peak_gib", std::ldexp(speed.planned_memory_bytes, -30)}},
                                      -1));
    return;
  }
  fmt::print(
      "{}, {} x {} new tokens: {:.1f} tokens/s (median of {}), prefill {:.2f} ms (prompt length {}), {}, time to first "
      "token {:.2f} s\n",
      model.name, batch_size, new_token_count, speed.tokens_per_second, speed.timed_run_count, speed.prefill_ms,
      options.prompt_length, format_bytes(speed.planned_memory_bytes), speed.first_token_seconds);
}

void add_generate_subcommand(Command& bench) {
  Command& command =
      bench.add_subcommand("generate", "Benchmark generation, including prefill; greedy decoding by default",
                           "kiln bench generate --model gpt2-124m --batch 64 --tokens 256");
  auto& options = command.create_options<BenchGenerateOptions>();
  DecodingSettings& decoding = options.generator.decoding;
  add_model_option(command, options.model);
  command.add_number("--batch", kGenerationBatchSizeRange, "Batch size in sequences", options.generator.batch_size);
  command.add_number("--tokens", kPositiveRange, "Number of new tokens per sequence",
                     decoding.stop_criteria.max_new_tokens);
  command.add_number("--prompt-tokens", kPositiveRange, "Prompt length in tokens", options.prompt_length);
  add_sampling_options(command, decoding.sampling);
  command.add_number("--seconds", {0, 1e6}, "Measurement duration in seconds, excluding one warmup run",
                     options.duration_seconds);
  add_device_options(command, options.device);
  add_inference_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_generation_benchmark(options); });
}

void add_bench_command(Command& root) {
  Command& bench = root.add_subcommand("bench", "Benchmark training or generation on random weights and tokens",
                                       "kiln bench train --model tiny\n"
                                       "kiln bench generate --model tiny");
  add_train_subcommand(bench);
  add_generate_subcommand(bench);
}

const Registration bench_registration(80, add_bench_command);

}  // namespace
}  // namespace kiln::cli
