#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/commands/commands.hpp"
#include "cli/options.hpp"
#include "data/data_options.hpp"
#include "eval/evaluate.hpp"

namespace kiln::cli {
namespace {

struct EvalOptions {
  EvalSettings eval;
  DeviceSettings device;
  bool json = false;
};

double compute_fraction(i64 count, i64 total) { return static_cast<double>(count) / static_cast<double>(total); }

void print_json(const EvaluationResult& evaluation) {
  OrderedJson json = OrderedJson::object();
  if (const auto& text = evaluation.language_model) {
    json = {{"loss", text->get_mean_loss()},
            {"perplexity", std::exp(text->get_mean_loss())},
            {"tokens", text->token_count}};
    if (text->byte_count > 0) json.update({{"bits_per_byte", text->get_bits_per_byte()}, {"bytes", text->byte_count}});
  }
  if (const auto& choices = evaluation.multiple_choice) {
    json.update({{"accuracy", compute_fraction(choices->correct_by_mean_loss, choices->example_count)},
                 {"accuracy_by_total", compute_fraction(choices->correct_by_total_loss, choices->example_count)},
                 {"questions", choices->example_count}});
  }
  fmt::print("{}\n", serialize_json(json, -1));
}

void print_text(const EvaluationResult& evaluation) {
  if (const auto& text = evaluation.language_model) {
    fmt::print("loss {:.4f}, perplexity {:.2f}{}, over {} tokens\n", text->get_mean_loss(),
               std::exp(text->get_mean_loss()),
               text->byte_count > 0 ? fmt::format(", {:.4f} bits per byte", text->get_bits_per_byte()) : "",
               format_count(text->token_count));
  }
  if (const auto& choices = evaluation.multiple_choice) {
    fmt::print("accuracy {:.4f} ({} of {} questions); {:.4f} when ranked by total loss\n",
               compute_fraction(choices->correct_by_mean_loss, choices->example_count),
               format_count(choices->correct_by_mean_loss), format_count(choices->example_count),
               compute_fraction(choices->correct_by_total_loss, choices->example_count));
  }
}

void run_eval(const EvalOptions& options) {
  if (options.eval.data_paths.empty())
    throw_invalid_input("eval requires --data: text, token shards or a multiple-choice file");
  (options.json ? print_json : print_text)(run_evaluation(options.eval, options.device));
}

void add_eval_command(Command& root) {
  Command& command = root.add_subcommand("eval", "Evaluate loss and perplexity on text, or multiple-choice accuracy",
                                         "kiln eval --model gpt2 --data book.txt --stride 512");
  auto& options = command.create_options<EvalOptions>();
  EvalSettings& settings = options.eval;
  command.add_text("--model", "M", "Model directory, llm.c .bin file or Hugging Face Hub model ID such as gpt2",
                   settings.model);
  command.add_text("--tokenizer", "T",
                   "Tokenizer: bytes, gpt2, a Hub model ID, a directory or a file (default: the model's tokenizer)",
                   settings.tokenizer);
  command.add_list("--data", "PATH",
                   "Evaluation data (text, JSON Lines, token shards or HellaSwag): files, directories or glob patterns",
                   settings.data_paths);
  add_data_options(command, settings.data_settings);
  command.add_number("--seq", kPositiveRange,
                     "Sequence length of each evaluation window (default: the model's context length)",
                     settings.window_settings.seq_len);
  command.add_number("--stride", kPositiveRange, "Sliding-window stride in tokens (default: --seq)",
                     settings.window_settings.stride);
  command.add_number("--batch", kPositiveRange, "Maximum batch size in sequences (default: chosen for the device)",
                     settings.window_settings.batch_size);
  command.add_number("--tokens", kPositiveRange, "Evaluate only the first N tokens", settings.max_tokens);
  command.add_number("--questions", kPositiveRange, "Evaluate only the first N multiple-choice questions",
                     settings.max_examples);
  command.add_config_option();
  add_device_options(command, options.device);
  add_inference_options(command, options.device);
  add_json_option(command, options.json);
  command.set_action([&options] { run_eval(options); });
}

const Registration eval_registration(25, add_eval_command);

}  // namespace
}  // namespace kiln::cli
