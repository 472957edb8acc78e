#include "train/train_inputs.hpp"

#include <fmt/ranges.h>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"
#include "data/data_files.hpp"
#include "runtime/model_tokenizer.hpp"

namespace kiln {
namespace {

constexpr i64 kMaxValidationTokens = i64{1} << 20;
constexpr i64 kEvalBatchCount = 200;

/// Returns the default dataset: CUDA source files separated by form feeds. Runs that trained on it resume only as long
/// as embed/corpus/ stays unchanged.
TokenDataset load_builtin_dataset(const Tokenizer* tokenizer, i64 vocab_size) {
  if (tokenizer == nullptr)
    throw_invalid_input("a model with vocab_size {} needs --data, or --tokenizer bytes", vocab_size);
  TokenDataset dataset(vocab_size);
  for (const std::string& document : split_string(get_embedded_corpus().front().text, '\f')) {
    dataset.add_text("the built-in corpus", document, *tokenizer);
  }
  return dataset;
}

/// Without --val, holds out the end of the training data for validation: 10%, up to kMaxValidationTokens or
/// --eval-tokens, whichever is larger.
TrainingData load_datasets(const TrainSettings& settings, const BatchShape& batch_shape, const Tokenizer* tokenizer,
                           i64 vocab_size) {
  const TokenDataset full_dataset =
      settings.data_paths.empty()
          ? load_builtin_dataset(tokenizer, vocab_size)
          : TokenDataset::load(select_training_files(settings.data_paths, settings.validation_paths), tokenizer,
                               vocab_size, settings.data_settings);
  TrainingData data{full_dataset, full_dataset.slice(0, 0)};
  if (!settings.validation_paths.empty()) {
    data.validation = TokenDataset::load(settings.validation_paths, tokenizer, vocab_size, settings.data_settings);
    if (data.validation.size() < 2)
      throw_invalid_input("--val has {}; expected at least 2", pluralize(data.validation.size(), "token"));
  } else if (const i64 held_out_token_count =
                 std::min(ceil_div(full_dataset.size(), 10),
                          std::max(kMaxValidationTokens, settings.eval_token_count.value_or(0)));
             held_out_token_count >= 2 && full_dataset.size() - held_out_token_count > batch_shape.seq_len) {
    data = {full_dataset.slice(0, full_dataset.size() - held_out_token_count),
            full_dataset.slice(full_dataset.size() - held_out_token_count, held_out_token_count)};
  }
  return data;
}

/// Returns the prefix of `validation` that each evaluation uses, or an empty dataset if it has no target tokens.
TokenDataset truncate_validation_set(const TokenDataset& validation, const TrainSettings& settings,
                                     const BatchShape& batch_shape) {
  const i64 eval_token_count = settings.eval_token_count.value_or(
      std::min(kMaxValidationTokens, kEvalBatchCount * batch_shape.batch_size * batch_shape.seq_len));
  TokenDataset subset = validation.slice(0, std::min(validation.size(), eval_token_count + 1));
  if (subset.size() == 0 || subset.count_loss_tokens() > 0) return subset;
  log_info(
      "warning: validation is disabled, because all {} validation tokens are prompt tokens; use another --val or a "
      "larger --eval-tokens",
      format_count(subset.size()));
  return subset.slice(0, 0);
}

void check_data_matches_saved(const RunState& current_state, const SavedRun& saved_run, const TrainSettings& settings) {
  if (current_state.training_data_fingerprint != saved_run.state.training_data_fingerprint) {
    if (settings.data_paths.empty())
      throw_invalid_input(
          "cannot resume: the tokens of the built-in corpus differ from the run's; start a new run with this one "
          "as --model");
    const std::string newer_files = format_files_modified_after(saved_run.start_time, settings.data_paths);
    throw_invalid_input(
        "cannot resume: the training data (--data {}) has changed{}; use the run's original files and data options, or "
        "start a new run with this one as --model",
        fmt::join(settings.data_paths, " "),
        newer_files.empty() ? "" : fmt::format(" (newer than the run: {})", newer_files));
  }
  if (current_state.validation_data_fingerprint != saved_run.state.validation_data_fingerprint) {
    throw_invalid_input(
        "cannot resume: the validation data has changed; use the run's original --data, --val and --eval-tokens");
  }
}

}  // namespace

Model open_initial_model(const TrainSettings& settings, const std::optional<SavedRun>& saved_run) {
  return open_model(saved_run && !saved_run->checkpoint_directory.empty() ? saved_run->checkpoint_directory.string()
                                                                          : settings.model);
}

TrainingInputs load_training_inputs(const TrainSettings& settings, const std::optional<SavedRun>& saved_run) {
  if (!saved_run) {
    check_output_outside_data(settings.data_paths, settings.output_directory);
    check_output_outside_data(settings.validation_paths, settings.output_directory);
  }
  const Model model = open_initial_model(settings, saved_run);
  const BatchShape batch_shape = settings.batch_shape.resolve_for_model(model.config);
  const auto tokenizer = load_model_tokenizer(
      model, settings.tokenizer, get_tokenizer_download_policy(settings.data_paths, settings.validation_paths));
  if (tokenizer && model.config.document_separator.value_or(tokenizer->get_eos_id()) != tokenizer->get_eos_id()) {
    log_info("the model's document_separator is {}, but the documents in the data are separated by token {}",
             *model.config.document_separator, tokenizer->get_eos_id());
  }
  TrainingData data = load_datasets(settings, batch_shape, tokenizer.get(), model.config.vocab_size);
  const ShuffledSequenceSampler sampler(data.training, batch_shape.seq_len, settings.seed);
  if (data.training.count_loss_tokens() == 0) {
    throw_invalid_input(
        "the training data has only prompt tokens, which are masked from the loss; add completions, or select their "
        "field with --completion-field");
  }
  const ResolvedTrainConfig train_config =
      resolve_train_config(settings, model, sampler.get_sequences_per_epoch(), saved_run);
  data.validation = truncate_validation_set(data.validation, settings, train_config.batch_shape);
  const RunState run_state{.options = train_config.options,
                           .working_directory = fs::current_path(),
                           .training_data_fingerprint = data.training.compute_fingerprint(),
                           .validation_data_fingerprint = data.validation.compute_fingerprint(),
                           .progress = saved_run ? saved_run->state.progress : TrainingProgress{}};
  if (saved_run) check_data_matches_saved(run_state, *saved_run, settings);
  if (settings.early_stopping_patience > 0 && data.validation.size() == 0)
    throw_invalid_input("--patience needs validation data; use --val or more training data");
  if (settings.sample_interval > 0 && !tokenizer)
    throw_invalid_input("--sample-every needs a tokenizer; specify one with --tokenizer");
  return {model, tokenizer, data, sampler, train_config, run_state};
}

void check_inputs_match_across_ranks(const TrainingInputs& inputs, const std::set<std::string>& per_rank_options,
                                     ProcessGroup& process_group) {
  std::map<std::string, std::string> settings_by_name;
  for (const auto& [key, values] : inputs.run_state.options) {
    if (!per_rank_options.contains(key)) settings_by_name["--" + key] = fmt::format("{}", fmt::join(values, " "));
  }
  const Json config_json = to_config_json(inputs.model.config);
  for (const auto& item : config_json.items()) settings_by_name["the model's " + item.key()] = item.value().dump();
  settings_by_name["the training data"] = inputs.run_state.training_data_fingerprint;
  settings_by_name["the validation data"] = inputs.run_state.validation_data_fingerprint;
  process_group.check_equal_across_ranks(settings_by_name);
}

}  // namespace kiln
