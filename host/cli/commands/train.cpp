#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/commands.hpp"
#include "cli/commands/kernels.hpp"
#include "cli/distributed_options.hpp"
#include "cli/options.hpp"
#include "inference/generate.hpp"
#include "train/resume_options.hpp"
#include "train/training_loop.hpp"

namespace kiln::cli {
namespace {

struct TrainOptions {
  TrainSettings train;
  DeviceSettings device;
  LauncherSettings launch;
  bool json = false;
};

void print_summary_json(const TrainSummary& summary, const fs::path& model_directory) {
  const TrainingProgress& progress = summary.progress;
  OrderedJson json = {{"model", model_directory.string()},
                      {"steps", progress.step},
                      {"loss", progress.loss},
                      {"elapsed_s", progress.elapsed_seconds},
                      {"stopped_early", summary.stop_reason != TrainSummary::completed}};
  if (progress.validation_loss) json["val_loss"] = *progress.validation_loss;
  if (progress.best_validation_loss) {
    json["best_val_loss"] = *progress.best_validation_loss;
    json["best_step"] = progress.best_step;
  }
  if (!summary.best_checkpoint.empty()) json["best_model"] = summary.best_checkpoint.string();
  fmt::print("{}\n", serialize_json(json));
}

void print_summary_text(const TrainSummary& summary, const fs::path& model_directory) {
  const TrainingProgress& progress = summary.progress;
  if (summary.stop_reason == TrainSummary::early_stopped)
    fmt::print("Stopped early because the validation loss stopped improving.\n");
  fmt::print("Trained {} in {:.1f} s, final loss {:.4f}", pluralize(progress.step, "step"), progress.elapsed_seconds,
             progress.loss);
  if (progress.validation_loss && progress.best_validation_loss) {
    fmt::print(" (validation {:.4f}, best {:.4f})", *progress.validation_loss, *progress.best_validation_loss);
  }
  fmt::print(". The model is in {}\n", model_directory.string());
  if (progress.evals_without_improvement > 0 && !summary.best_checkpoint.empty()) {
    fmt::print("The best checkpoint is in {}\n", summary.best_checkpoint.string());
  }
}

void print_sample(const fs::path& model_directory, DeviceSettings device) {
  const GenerateSettings settings{.model = model_directory,
                                  .prompts = {"#pragma unroll\n"},
                                  .generator = {{.stop_criteria = {400}, .sampling = {.temperature = 0.6}}}};
  device.quiet = true;
  fmt::print("\nSample:\n\n{}", settings.prompts.front());
  run_generation(settings, device, [](const TextDelta& delta) { fmt::print("{}", delta.text); });
  fmt::print("\n");
}

RunDirectory open_run_directory(const TrainSettings& settings, ProcessGroup& process_group) {
  if (!process_group.is_root()) return RunDirectory(process_group.broadcast({}));
  return {settings.output_directory, get_existing_run_policy(settings)};
}

void run_train(Command& command, TrainOptions& options) {
  TrainSettings& settings = options.train;
  TrainSummary summary;
  fs::path model_directory;
  run_distributed(options.launch, [&](ProcessGroup& process_group) {
    RunDirectory run_directory = open_run_directory(settings, process_group);
    if (process_group.is_root()) process_group.broadcast(run_directory.get_resume_path().string());
    inherit_options(command, settings, run_directory, process_group.get_world_size());
    summary = run_training(settings, options.device, run_directory, process_group);
    model_directory = run_directory.get_model_directory();
  });
  (options.json ? print_summary_json : print_summary_text)(summary, model_directory);
  if (summary.stop_reason == TrainSummary::interrupted) {
    const std::string resume_hint =
        fmt::format("; continue with --resume --out {}", model_directory.parent_path().string());
    throw_runtime_error("stopped by a signal after step {}{}", summary.progress.step,
                        settings.keep_checkpoint_count > 0 ? resume_hint : "");
  }
  if (settings.data_paths.empty() && !options.json) print_sample(model_directory, options.device);
}

void add_train_command(Command& root) {
  Command& command = root.add_subcommand("train", "Train or fine-tune a model",
                                         "kiln train --model gpt2 --data notes/ --out runs/notes\n"
                                         "kiln train --resume --out runs/notes\n"
                                         "kiln train --model tiny --data book.txt --steps 2000");
  auto& options = command.create_options<TrainOptions>();
  add_train_options(command, options.train);
  command.add_config_option();
  add_device_options(command, options.device);
  add_distributed_options(command, options.launch, options.device);
  add_training_hook_options(command, options.train.hooks);
  add_profiler_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&command, &options] { run_train(command, options); });
}

const Registration train_registration(10, add_train_command);

}  // namespace
}  // namespace kiln::cli
