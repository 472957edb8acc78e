#include "eval/evaluate.hpp"

#include <algorithm>
#include <limits>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/text.hpp"
#include "data/data_files.hpp"
#include "eval/loss_evaluator.hpp"
#include "runtime/length_buckets.hpp"
#include "runtime/micro_batch_planner.hpp"
#include "runtime/model_tokenizer.hpp"

namespace kiln {
namespace {

/// Logs the progress of a long evaluation every few seconds.
class ProgressLogger {
 public:
  ProgressLogger(std::string_view unit, i64 total_count) : unit_(unit), total_count_(total_count) {}

  void add_completed(i64 count) {
    constexpr double kLogIntervalSeconds = 5;
    completed_count_ += count;
    if (log_stopwatch_.get_elapsed_seconds() < kLogIntervalSeconds || completed_count_ == total_count_) return;
    log_stopwatch_.restart();
    log_info("evaluated {} of {} {}, {:.0f} s remaining", format_count(completed_count_), format_count(total_count_),
             unit_,
             total_stopwatch_.get_elapsed_seconds() * static_cast<double>(total_count_ - completed_count_) /
                 static_cast<double>(completed_count_));
  }

 private:
  std::string_view unit_;
  i64 total_count_;
  i64 completed_count_ = 0;
  Stopwatch total_stopwatch_, log_stopwatch_;
};

WindowSettings resolve_window_settings(const WindowSettings& requested, const ModelConfig& config) {
  const i64 seq_len =
      BatchShape{std::max<i64>(requested.batch_size, 1), requested.seq_len}.resolve_for_model(config).seq_len;
  if (requested.stride > seq_len) {
    throw_invalid_input("--stride is {}, but windows of {} tokens would then skip tokens; use at most {}",
                        requested.stride, seq_len, seq_len);
  }
  return {seq_len, requested.stride > 0 ? requested.stride : seq_len, requested.batch_size};
}

/// Returns the decoded length of each token ID, or an empty vector without a tokenizer. EOS has length 0.
std::vector<i64> get_token_byte_lengths(const Tokenizer* tokenizer, i64 vocab_size) {
  if (tokenizer == nullptr) return {};
  std::vector<i64> byte_lengths(vocab_size);
  for (i32 token = 0; token < std::min(vocab_size, tokenizer->get_vocab_size()); ++token) {
    byte_lengths[token] = token == tokenizer->get_eos_id() ? 0 : std::ssize(tokenizer->decode(token));
  }
  return byte_lengths;
}

void mask_last_sequence_prefix(Batch& batch, i64 token_count) {
  std::fill_n(batch.targets.end() - batch.seq_len, token_count, kIgnoreIndex);
}

/// The context of a multiple-choice example, followed by one of its endings.
struct CandidateSequence {
  const std::vector<i32>* context;
  const std::vector<i32>* ending;
  i64 context_length;  // After truncation.
  double loss = 0;

  [[nodiscard]] i64 get_input_length() const { return context_length + std::ssize(*ending) - 1; }

  void append_to_batch(Batch& batch) const {
    std::vector<i32> tokens(context->end() - context_length, context->end());
    tokens.insert(tokens.end(), ending->begin(), ending->end());
    batch.append_sequence(tokens);
    mask_last_sequence_prefix(batch, context_length - 1);
  }
};

void validate_example(const MultipleChoiceExample& example, i64 vocab_size, i64 seq_len) {
  i32 max_token_id = *std::max_element(example.context.begin(), example.context.end());
  for (const std::vector<i32>& ending : example.endings) {
    if (std::ssize(ending) > seq_len)
      throw_invalid_input("an ending has {} tokens, but a window (--seq) is limited to {}", ending.size(), seq_len);
    max_token_id = std::max(max_token_id, *std::max_element(ending.begin(), ending.end()));
  }
  if (max_token_id >= vocab_size)
    throw_invalid_input("the example has token ID {}, but the model's vocab_size is {}", max_token_id, vocab_size);
}

std::vector<CandidateSequence> build_candidates(const std::vector<MultipleChoiceExample>& examples, i64 seq_len) {
  std::vector<CandidateSequence> candidates;
  i64 truncated_count = 0;
  for (const MultipleChoiceExample& example : examples) {
    for (const std::vector<i32>& ending : example.endings) {
      const i64 context_length = std::min(std::ssize(example.context), seq_len + 1 - std::ssize(ending));
      truncated_count += context_length < std::ssize(example.context) ? 1 : 0;
      candidates.push_back({&example.context, &ending, context_length});
    }
  }
  if (truncated_count > 0)
    log_info("the context of {} of {} endings is truncated to fit in a window of {} tokens", truncated_count,
             candidates.size(), seq_len);
  return candidates;
}

void compute_candidate_losses(const LossEvaluator& evaluator, std::vector<CandidateSequence>& candidates) {
  std::map<const BatchInputs*, std::vector<CandidateSequence*>> candidates_by_bucket;
  for (CandidateSequence& candidate : candidates)
    candidates_by_bucket[&evaluator.find_bucket(candidate.get_input_length()).batch_inputs].push_back(&candidate);
  ProgressLogger progress("endings", std::ssize(candidates));
  for (const auto& [batch_inputs, bucket_candidates] : candidates_by_bucket) {
    for (size_t next_index = 0; next_index < bucket_candidates.size();) {
      Batch batch{batch_inputs->seq_len};
      for (size_t i = next_index; i < bucket_candidates.size() && batch.get_batch_size() < batch_inputs->batch_size;
           ++i)
        bucket_candidates[i]->append_to_batch(batch);
      for (const double loss : evaluator.compute_sequence_losses(batch)) bucket_candidates[next_index++]->loss = loss;
      progress.add_completed(batch.get_batch_size());
    }
  }
}

}  // namespace

LanguageModelScore evaluate_language_model(const Device& device, const Model& model, const TokenDataset& dataset,
                                           const Tokenizer* tokenizer, const WindowSettings& settings) {
  const auto [seq_len, stride, batch_size] = resolve_window_settings(settings, model.config);
  const i64 input_token_count = dataset.size() - 1;
  if (input_token_count < 1 || dataset.count_loss_tokens() < 1) {
    throw_invalid_input(
        "the data has {} and no targets to evaluate; the first token and prompt tokens are masked from the loss",
        pluralize(dataset.size(), "token"));
  }
  const i64 window_count = 1 + ceil_div(std::max<i64>(input_token_count - seq_len, 0), stride);
  const i64 padded_seq_len =
      input_token_count < seq_len ? get_bucket_length(input_token_count, seq_len, device) : seq_len;
  const LossEvaluator evaluator(
      device, model,
      {{std::min(batch_size > 0 ? batch_size : get_saturating_batch_size(padded_seq_len, device), window_count),
        padded_seq_len, device.precision}});
  const i64 planned_batch_size = evaluator.find_bucket(padded_seq_len).batch_inputs.batch_size;
  const std::vector<i64> byte_lengths = get_token_byte_lengths(tokenizer, model.config.vocab_size);

  LanguageModelScore score;
  ProgressLogger progress("windows", window_count);
  for (i64 window_index = 0; window_index < window_count;) {
    Batch batch{padded_seq_len};
    for (; window_index < window_count && batch.get_batch_size() < planned_batch_size; ++window_index) {
      batch.append_sequence(dataset, window_index * stride,
                            std::min(seq_len, input_token_count - window_index * stride) + 1);
      if (window_index > 0) mask_last_sequence_prefix(batch, seq_len - stride);
    }
    for (const double loss : evaluator.compute_sequence_losses(batch)) score.total_loss += loss;
    score.token_count += batch.count_loss_tokens();
    for (const i32 target : batch.targets)
      score.byte_count += target == kIgnoreIndex || byte_lengths.empty() ? 0 : byte_lengths[target];
    progress.add_completed(batch.get_batch_size());
  }
  return score;
}

MultipleChoiceScore evaluate_multiple_choice(const Device& device, const Model& model,
                                             const std::vector<MultipleChoiceExample>& examples,
                                             const WindowSettings& settings) {
  const i64 seq_len = resolve_window_settings(settings, model.config).seq_len;
  std::vector<CandidateSequence> candidates = build_candidates(examples, seq_len);
  std::vector<i64> lengths(candidates.size());
  std::transform(candidates.begin(), candidates.end(), lengths.begin(),
                 std::mem_fn(&CandidateSequence::get_input_length));
  const i64 max_batch_size = settings.batch_size > 0 ? settings.batch_size : std::numeric_limits<i64>::max();
  compute_candidate_losses(LossEvaluator(device, model, make_bucket_shapes(lengths, seq_len, max_batch_size, device)),
                           candidates);

  MultipleChoiceScore score{.example_count = std::ssize(examples)};
  auto example_begin = candidates.begin();
  for (const MultipleChoiceExample& example : examples) {
    const auto example_end = example_begin + std::ssize(example.endings);
    const auto is_correct = [&](const auto& get_loss) {
      const auto has_lower_loss = [&](const CandidateSequence& a, const CandidateSequence& b) {
        return get_loss(a) < get_loss(b);
      };
      return std::min_element(example_begin, example_end, has_lower_loss) - example_begin == example.label ? 1 : 0;
    };
    score.correct_by_mean_loss +=
        is_correct([](const CandidateSequence& candidate) { return candidate.loss / std::ssize(*candidate.ending); });
    score.correct_by_total_loss += is_correct([](const CandidateSequence& candidate) { return candidate.loss; });
    example_begin = example_end;
  }
  return score;
}

EvaluationResult run_evaluation(const EvalSettings& settings, const DeviceSettings& device_settings) {
  const Model model = open_pretrained_model(settings.model);
  const i64 seq_len = resolve_window_settings(settings.window_settings, model.config).seq_len;
  const auto tokenizer =
      load_model_tokenizer(model, settings.tokenizer, get_tokenizer_download_policy(settings.data_paths, {}));

  std::vector<std::string> text_paths;
  std::vector<MultipleChoiceExample> examples;
  for (const fs::path& path : expand_paths(settings.data_paths)) {
    if (settings.data_settings.format != DataFormat::automatic || !is_multiple_choice_file(path)) {
      text_paths.push_back(path);
      continue;
    }
    i64 example_number = 0;
    for (MultipleChoiceExample& example : read_multiple_choice_examples(path, tokenizer.get())) {
      if (settings.max_examples > 0 && std::ssize(examples) == settings.max_examples) break;
      with_error_context(fmt::format("{}: question {}", path.string(), ++example_number),
                         [&] { validate_example(example, model.config.vocab_size, seq_len); });
      examples.push_back(std::move(example));
    }
  }
  TokenDataset dataset(model.config.vocab_size);
  if (!text_paths.empty())
    dataset = TokenDataset::load(text_paths, tokenizer.get(), model.config.vocab_size, settings.data_settings);
  if (settings.max_tokens > 0) dataset = dataset.slice(0, std::min(dataset.size(), settings.max_tokens + 1));

  const Device device = open_device(device_settings);
  EvaluationResult result;
  if (!text_paths.empty())
    result.language_model = evaluate_language_model(device, model, dataset, tokenizer.get(), settings.window_settings);
  if (!examples.empty())
    result.multiple_choice = evaluate_multiple_choice(device, model, examples, settings.window_settings);
  return result;
}

}  // namespace kiln
