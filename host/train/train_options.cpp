#include "train/train_options.hpp"

#include <fmt/ranges.h>

#include "data/data_options.hpp"

namespace kiln {
namespace {

void add_schedule_options(OptionTable& options, TrainSettings& settings) {
  constexpr NumberRange kRateRange{0, 100};
  constexpr NumberRange kBetaRange{0, 0.999999};
  OptimizerSettings& optimizer = settings.optimizer_settings;
  options.begin_section("Training length and learning rate schedule");
  options
      .add_number("--steps", kPositiveRange,
                  "Number of optimizer steps (default: 1000; when fine-tuning, 3 epochs if that is fewer)",
                  settings.total_steps)
      .add_flags(Option::saved_with_default | Option::training_length);
  options.add_number("--tokens", {1, 1e15}, "Training length in tokens, instead of --steps", settings.total_tokens)
      .add_flags(Option::transient | Option::training_length);
  options.add_number("--epochs", {1e-9, 1e9}, "Training length in epochs, instead of --steps", settings.epoch_count)
      .add_flags(Option::transient | Option::training_length);
  options
      .add_number("--lr", kRateRange,
                  "Peak learning rate (default: min(2e-3, 6e-4 * 768 / hidden size); 1/10 of that when fine-tuning)",
                  settings.learning_rate)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--min-lr", kRateRange, "Learning rate at the last step (default: --lr / 10)",
                  settings.min_learning_rate)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--warmup", kNonNegativeRange, "Number of linear warmup steps (default: --steps / 10, at most 700)",
                  settings.warmup_steps)
      .add_flags(Option::fixed_on_resume);
  const Option& schedule_option = options
                                      .add_choice("--schedule",
                                                  "Learning rate schedule after warmup: cosine, linear, constant or "
                                                  "wsd (warmup-stable-decay) (default: cosine)",
                                                  {"cosine", "linear", "constant", "wsd"}, optimizer.lr_schedule)
                                      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--decay-steps", kPositiveRange,
                  "Number of final decay steps for --schedule wsd (default: --steps / 5)", settings.decay_steps)
      .add_flags(Option::saved_with_default)
      .set_parent(schedule_option, "wsd");
  options
      .add_number("--batch-warmup", {0, 1e9}, "Number of steps over which the batch size ramps up to --batch",
                  optimizer.batch_size_schedule.warmup_steps)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--start-batch", kPositiveRange, "Initial batch size for --batch-warmup (default: --batch / 8)",
                  settings.initial_batch_size)
      .add_flags(Option::fixed_on_resume);
  options
      .add_choice(
          "--scale-lr",
          "Scale the learning rate with the batch size during --batch-warmup: none, sqrt or linear (default: none)",
          {"none", "sqrt", "linear"}, optimizer.lr_batch_scaling)
      .add_flags(Option::fixed_on_resume);
  options.begin_section("Optimizer");
  const Option& optimizer_option = add_optimizer_option(options, optimizer.kind);
  options
      .add_number("--muon-lr", kRateRange, "Peak learning rate for Muon (default: 0.02; 0.002 when fine-tuning)",
                  settings.muon_learning_rate)
      .add_flags(Option::fixed_on_resume)
      .set_parent(optimizer_option, "muon");
  options.add_number("--muon-momentum", kBetaRange, "Muon momentum coefficient", optimizer.muon_momentum)
      .add_flags(Option::fixed_on_resume)
      .set_parent(optimizer_option, "muon");
  options.add_number("--beta1", kBetaRange, "AdamW decay rate of the first moment", optimizer.beta1)
      .add_flags(Option::fixed_on_resume);
  options.add_number("--beta2", kBetaRange, "AdamW decay rate of the second moment", optimizer.beta2)
      .add_flags(Option::fixed_on_resume);
  options.add_number("--epsilon", {1e-30, 1}, "AdamW epsilon", optimizer.epsilon).add_flags(Option::fixed_on_resume);
  options
      .add_number("--weight-decay", kRateRange,
                  "Weight decay, applied to weight matrices and embeddings but not to biases or norms",
                  optimizer.weight_decay)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--clip", {0, 1e30}, "Maximum global gradient norm; 0 disables gradient clipping",
                  optimizer.max_grad_norm)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--ema", kBetaRange,
                  "Decay of an exponential moving average of the weights, which is used for validation, samples and "
                  "saved models",
                  optimizer.ema_decay)
      .add_flags(Option::fixed_on_resume);
}

void add_periodic_action_options(OptionTable& options, TrainSettings& settings) {
  options.begin_section("Validation, checkpoints and samples");
  options
      .add_number("--eval-every", kNonNegativeRange,
                  "Validation interval in steps; 0 validates only at the end (default: 250; when fine-tuning, "
                  "--steps / 10 clamped to [10, 250])",
                  settings.eval_interval)
      .add_flags(Option::saved_with_default);
  options.add_number("--eval-tokens", kPositiveRange,
                     "Number of validation tokens (default: 200 batches, at most 2^20 tokens)",
                     settings.eval_token_count);
  options.add_number("--patience", kNonNegativeRange,
                     "Early stopping: stop after N consecutive validations without improvement",
                     settings.early_stopping_patience);
  options.add_number("--checkpoint-minutes", {0, 1e6},
                     "Checkpoint interval in minutes; 0 disables time-based checkpoints",
                     settings.checkpoint_period_minutes);
  options.add_number("--checkpoint-every", kNonNegativeRange, "Also save a checkpoint every N steps",
                     settings.checkpoint_interval);
  options.add_number("--keep-checkpoints", kNonNegativeRange,
                     "Number of recent checkpoints to keep in addition to the best one; 0 disables checkpoints",
                     settings.keep_checkpoint_count);
  options.add_number("--sample-every", kNonNegativeRange, "Generate and print a text sample every N steps",
                     settings.sample_interval);
  options.add_number("--sample-tokens", {1, 1e6}, "Number of new tokens per sample", settings.sample_token_count);
  options.add_text("--prompt", "TEXT", "Prompt for the samples", settings.sample_prompt);
  options.add_flag("--tensorboard", "Write TensorBoard event files to tensorboard/ in the run directory",
                   settings.tensorboard);
}

}  // namespace

const Option& add_optimizer_option(OptionTable& options, OptimizerKind& optimizer_kind) {
  return options
      .add_choice("--optimizer",
                  "Optimizer: adamw, or muon, which uses Muon for the transformer blocks' weight matrices and AdamW "
                  "for the rest (default: adamw)",
                  {"adamw", "muon"}, optimizer_kind)
      .add_flags(Option::fixed_on_resume);
}

void add_model_option(OptionTable& options, std::string& model) {
  options
      .add_text(
          "--model", "M",
          fmt::format(
              "Model directory, llm.c .bin file or Hugging Face Hub model ID such as gpt2. For random initialization,\n"
              "a model config .json file or a preset: {}",
              fmt::join(get_preset_names(), ", ")),
          model)
      .add_flags(Option::saved_with_default | Option::path | Option::per_rank);
}

void add_shape_options(OptionTable& options, BatchShape& shape, const std::string& batch_help) {
  options.add_number("--batch", kPositiveRange, batch_help, shape.batch_size).add_flags(Option::fixed_on_resume);
  options
      .add_number("--seq", kPositiveRange, "Sequence length in tokens (default: the model's context length)",
                  shape.seq_len)
      .add_flags(Option::fixed_on_resume);
  options
      .add_number("--micro-batch", kPositiveRange,
                  "Micro-batch size for gradient accumulation (default: chosen to fit in memory)",
                  shape.micro_batch_size)
      .add_flags(Option::device_specific);
}

void add_train_options(OptionTable& options, TrainSettings& settings) {
  options.begin_section("Model and data");
  add_model_option(options, settings.model);
  options
      .add_list("--data", "PATH",
                "Training data (text, JSON Lines or token shards): files, directories or glob patterns (default: "
                "a built-in corpus of CUDA source)",
                settings.data_paths)
      .add_flags(Option::path | Option::per_rank);
  options
      .add_list("--val", "PATH", "Validation data (default: held out from the end of --data)",
                settings.validation_paths)
      .add_flags(Option::path | Option::per_rank);
  add_data_options(options, settings.data_settings);
  options
      .add_text("--tokenizer", "T",
                "Tokenizer: bytes, gpt2, a Hub model ID, a directory or a file (default: the model's tokenizer)",
                settings.tokenizer)
      .add_flags(Option::path | Option::per_rank);
  options.begin_section("Training run");
  options
      .add_path("--out", "DIR",
                "Run directory for the model, checkpoints and metrics (default: a new directory under runs/)",
                settings.output_directory)
      .add_flags(Option::transient);
  options.add_flag("--overwrite", "Replace an existing run in --out", settings.overwrite).add_flags(Option::transient);
  options
      .add_flag("--resume", "Resume the run in --out, or the latest run under runs/, with its saved options",
                settings.resume)
      .add_flags(Option::transient);
  add_shape_options(options, settings.batch_shape,
                    "Global batch size in sequences; the default is reduced when fine-tuning on a small dataset");
  options
      .add_number("--seed", kSeedRange, "Random seed for weight initialization, data order and dropout", settings.seed)
      .add_flags(Option::fixed_on_resume);
  add_schedule_options(options, settings);
  add_periodic_action_options(options, settings);
}

}  // namespace kiln
