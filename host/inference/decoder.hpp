#pragma once

#include <deque>

#include "model/decode_program.hpp"
#include "runtime/device.hpp"
#include "runtime/model_files.hpp"

namespace kiln {

/// The sizes that a Decoder is planned for.
struct DecodeLimits {
  i64 slot_count = 1;
  std::vector<i64> prompt_lengths;
  i64 max_new_tokens = 1;
  i64 window_stride = 1;  // Number of oldest tokens dropped when the context window is full.
  std::optional<SamplerConfig> sampler_config;
};

struct DecodePlan {
  DecodeProgram decode_program;
  Plan plan;
  DecodeLimits limits;
};

DecodePlan plan_decoding(const ModelConfig& config, const DecodeLimits& limits, const Device& device);

/// Computes the next token, or its logits, for a batch of sequences, one per slot. Maintains their KV cache, and slides
/// the context window of a sequence that exceeds the model's max_seq_len.
///
/// When sampling on a GPU, decode steps are enqueued ahead of the caller, assuming that each sampled token is appended.
/// If one is not, those steps are discarded. This never changes the output, because a sample depends only on its RNG
/// key and position.
class Decoder {
 public:
  Decoder(const Device& device, const Model& model, DecodePlan decode_plan);

  [[nodiscard]] i64 get_slot_count() const { return std::ssize(slots_); }
  [[nodiscard]] i64 get_planned_memory_bytes() const { return executable_.get_plan().get_total_bytes(); }

  /// Starts a new sequence in `slot`. `prompt` must be non-empty, and its length must be in the planned prompt_lengths.
  void start_sequence(i64 slot, std::span<const i32> prompt, u64 rng_key = 0);
  void append_token(i64 slot, i32 token);
  void clear_slot(i64 slot) { slots_[slot] = {}; }

  /// Copies the sequence in `source_slot` to `slot`. Between two decode steps, no slot may be both a source and a
  /// destination.
  void copy_slot(i64 slot, i64 source_slot);

  /// Returns the most recent tokens of the sequence in `slot`, which the model attends to.
  [[nodiscard]] std::span<const i32> get_window(i64 slot) const { return slots_[slot].window; }

  /// Runs one decode step for every non-empty slot.
  void run_decode_step();

  /// Requires a plan with a sampler_config.
  [[nodiscard]] i32 get_sampled_token(i64 slot) const;

  /// Requires a plan without a sampler_config. The logits exclude vocabulary padding, and the caller may modify them.
  [[nodiscard]] std::span<float> get_logits(i64 slot);

 private:
  struct Slot {
    std::vector<i32> window;
    i64 cached_token_count = 0;      // Number of window tokens in the KV cache.
    std::optional<i64> source_slot;  // The slot from which the KV cache entries are yet to be copied.
    u64 rng_key = 0;
    i64 remaining_token_count = 0;
  };

  /// Decode steps that are enqueued together, followed by one download.
  struct StepBatch {
    i64 end_step;  // Counted from the last restart_queue.
    Runnable wait_for_download;
  };

  /// Counts the decode steps since the sequences were last uploaded to the device.
  struct DecodeQueueState {
    i64 consumed_steps = 0, downloaded_steps = 0, enqueued_steps = 0;
    i64 max_steps = 0;  // By this step every sequence has finished or filled its window.
    std::deque<StepBatch> step_batches;
  };

  void prefill_pending();
  void run_prefill(const DecodeProgram::PrefillGraph& prefill_graph, std::span<const i64> slot_indices);
  void copy_pending_kv_caches();
  void restart_queue();
  void download_sampled_tokens();

  DecodeProgram decode_program_;
  Executable executable_;
  i64 vocab_size_;
  i64 window_stride_;
  i64 max_new_tokens_;
  bool is_async_;
  std::vector<Slot> slots_;
  std::vector<float> logits_;
  std::vector<i32> host_tokens_;
  std::optional<DecodeQueueState> queue_state_;  // Reset when the host's sequences diverge from the device's.
};

}  // namespace kiln
