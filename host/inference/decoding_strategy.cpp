#include "inference/decoding_strategy.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "inference/log_softmax.hpp"

namespace kiln {
namespace {

class SamplingStrategy final : public DecodingStrategy {
 public:
  SamplingStrategy(const DecodingContext& context, std::span<const i32> prompt, u64 rng_key)
      : context_(context), output_(context.settings.stop_criteria, context.tokenizer) {
    context.decoder.start_sequence(context.first_slot, prompt, rng_key);
  }

  bool process_step() override {
    const auto& [decoder, slot, settings, tokenizer] = context_;
    const i32 token = decoder.get_sampled_token(slot);
    output_.append_token(token);
    if (output_.get_finish_reason()) {
      decoder.clear_slot(slot);
      return false;
    }
    decoder.append_token(slot, token);
    return true;
  }

  [[nodiscard]] std::span<const SequenceOutput> get_outputs() const override { return {&output_, 1}; }

 private:
  DecodingContext context_;
  SequenceOutput output_;
};

class BeamSearch final : public DecodingStrategy {
 public:
  BeamSearch(const DecodingContext& context, std::span<const i32> prompt)
      : context_(context), num_beams_(context.settings.num_beams) {
    context.decoder.start_sequence(context.first_slot, prompt);
    active_beams_.push_back({{context.settings.stop_criteria, context.tokenizer}, 0, context.first_slot});
  }

  bool process_step() override {
    ++generated_length_;
    extend_beams();
    const bool is_done =
        active_beams_.empty() || (std::ssize(finished_beams_) == num_beams_ &&
                                  apply_length_penalty(active_beams_.front().score) <= finished_beams_.back().score);
    if (is_done) {
      active_beams_.clear();
      for (i64 i = 0; i < std::min(context_.settings.num_samples, std::ssize(finished_beams_)); ++i) {
        outputs_.push_back(std::move(finished_beams_[i].output));
      }
    }
    assign_beam_slots();
    return !is_done;
  }

  [[nodiscard]] std::span<const SequenceOutput> get_outputs() const override { return outputs_; }

 private:
  struct Beam {
    SequenceOutput output;
    double score;  // Sum of log-probabilities. For a finished beam, with the length penalty applied.
    i64 slot;
  };

  struct Candidate {
    double score;
    const Beam* parent;
    i32 token;
  };

  [[nodiscard]] double apply_length_penalty(double score) const {
    return score / std::pow(static_cast<double>(generated_length_), context_.settings.length_penalty);
  }

  /// Returns the candidates in descending order of score. Each beam contributes its top 2 * num_beams tokens, so that
  /// enough candidates remain if some finish.
  [[nodiscard]] std::vector<Candidate> rank_candidates() const {
    std::vector<Candidate> candidates;
    for (const Beam& beam : active_beams_) {
      const std::span logits = context_.decoder.get_logits(beam.slot);
      const std::span scores = logits.first(get_sampled_vocab_size(std::ssize(logits), context_.tokenizer));
      apply_log_softmax(scores);
      apply_repetition_penalty(logits, context_.decoder.get_window(beam.slot),
                               context_.settings.sampling.repetition_penalty);
      std::vector<i32> tokens(scores.size());
      std::iota(tokens.begin(), tokens.end(), 0);
      const auto top_k_end = tokens.begin() + std::min(2 * num_beams_, std::ssize(tokens));
      std::partial_sort(tokens.begin(), top_k_end, tokens.end(), [&](i32 a, i32 b) { return scores[a] > scores[b]; });
      std::for_each(tokens.begin(), top_k_end, [&](i32 token) {
        candidates.push_back({beam.score + scores[token], &beam, token});
      });
    }
    std::stable_sort(candidates.begin(), candidates.end(),
                     [](const auto& a, const auto& b) { return a.score > b.score; });
    return candidates;
  }

  /// Replaces the active beams with their best children. Each child still refers to its parent's slot.
  void extend_beams() {
    const std::vector<Candidate> candidates = rank_candidates();
    const i64 max_candidates =
        generated_length_ == context_.settings.stop_criteria.max_new_tokens ? num_beams_ : std::ssize(candidates);
    std::vector<Beam> children;
    for (i64 rank = 0; rank < std::min(max_candidates, std::ssize(candidates)) && std::ssize(children) < num_beams_;
         ++rank) {
      const auto& [score, parent, token] = candidates[rank];
      Beam child{parent->output, score, parent->slot};
      child.output.append_token(token);
      if (!child.output.get_finish_reason()) {
        children.push_back(std::move(child));
      } else if (rank < num_beams_) {
        child.score = apply_length_penalty(score);
        finished_beams_.push_back(std::move(child));
      }
    }
    active_beams_ = std::move(children);
    std::stable_sort(finished_beams_.begin(), finished_beams_.end(),
                     [](const Beam& a, const Beam& b) { return a.score > b.score; });
    if (std::ssize(finished_beams_) > num_beams_)
      finished_beams_.erase(finished_beams_.begin() + num_beams_, finished_beams_.end());
  }

  /// The first child of a beam keeps its slot. Other children are copied to the slots of beams without children.
  void assign_beam_slots() {
    Decoder& decoder = context_.decoder;
    std::vector<bool> is_slot_used(num_beams_);
    std::vector<Beam*> beams_to_copy;
    for (Beam& beam : active_beams_) {
      if (is_slot_used[beam.slot - context_.first_slot]) beams_to_copy.push_back(&beam);
      is_slot_used[beam.slot - context_.first_slot] = true;
    }
    for (i64 i = 0; i < num_beams_; ++i) {
      const i64 slot = context_.first_slot + i;
      if (is_slot_used[i]) continue;
      decoder.clear_slot(slot);
      if (beams_to_copy.empty()) continue;
      decoder.copy_slot(slot, std::exchange(beams_to_copy.back()->slot, slot));
      beams_to_copy.pop_back();
    }
    for (const Beam& beam : active_beams_) decoder.append_token(beam.slot, beam.output.get_tokens().back());
  }

  DecodingContext context_;
  i64 num_beams_;
  i64 generated_length_ = 0;
  std::vector<Beam> active_beams_, finished_beams_;  // In descending order of score.
  std::vector<SequenceOutput> outputs_;
};

}  // namespace

i64 get_sampled_vocab_size(i64 vocab_size, const Tokenizer* tokenizer) {
  return tokenizer != nullptr ? std::min(vocab_size, tokenizer->get_vocab_size()) : vocab_size;
}

std::unique_ptr<DecodingStrategy> make_sampling_strategy(const DecodingContext& context, std::span<const i32> prompt,
                                                         u64 rng_key) {
  return std::make_unique<SamplingStrategy>(context, prompt, rng_key);
}

std::unique_ptr<DecodingStrategy> make_beam_search(const DecodingContext& context, std::span<const i32> prompt) {
  return std::make_unique<BeamSearch>(context, prompt);
}

}  // namespace kiln
