#include "inference/decoder.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.hpp"
#include "inference/log_softmax.hpp"
#include "math/sampling.h"
#include "runtime/length_buckets.hpp"

namespace kiln {
namespace {

/// Larger step batches save negligible time, and make streamed text arrive in visible chunks.
constexpr i64 kMaxStepBatchSize = 8;

/// Above these token counts, compute time dominates launch overhead and library GEMMs beat the fused linear kernels.
bool should_fuse_linears(i64 token_count, const ModelConfig& config, const Device& device) {
  if (!device.is_gpu()) return token_count <= 32;
  if (device.precision == DType::f32) return token_count <= 4;
  return token_count <= 16 || (token_count <= kMaxDecodeLinearRows && token_count * config.hidden_size <= 64 * 1024);
}

}  // namespace

DecodePlan plan_decoding(const ModelConfig& config, const DecodeLimits& limits, const Device& device) {
  std::vector<i64> prefill_lengths;
  i64 max_window_length = 1;  // The last generated token is never an input.
  for (const i64 prompt_length : limits.prompt_lengths) {
    const i64 window_length = std::min(prompt_length, config.max_seq_len);
    const i64 final_window_length = window_length + limits.max_new_tokens - 1;
    prefill_lengths.push_back(window_length - 1);
    if (final_window_length > config.max_seq_len) prefill_lengths.push_back(config.max_seq_len - limits.window_stride);
    max_window_length = std::max(max_window_length, std::min(final_window_length, config.max_seq_len));
  }
  std::erase(prefill_lengths, 0);

  const i64 max_seq_len = get_bucket_length(max_window_length, config.max_seq_len, device);
  DecodeShape shape{.slot_count = limits.slot_count,
                    .max_seq_len = max_seq_len,
                    .precision = device.precision,
                    .use_decode_linear = should_fuse_linears(limits.slot_count, config, device),
                    .int8_weights = device.int8,
                    .sampler = limits.sampler_config};
  for (const MicroBatchConfig& prefill_shape :
       make_bucket_shapes(prefill_lengths, max_seq_len, limits.slot_count, device)) {
    shape.prefill_shapes.push_back(
        {prefill_shape.batch_size, prefill_shape.seq_len,
         should_fuse_linears(prefill_shape.batch_size * prefill_shape.seq_len, config, device)});
  }
  DecodeProgram decode_program(config, shape, 1);
  Plan plan = make_plan(decode_program.program, device.variant_registry);
  return {std::move(decode_program), std::move(plan), limits};
}

Decoder::Decoder(const Device& device, const Model& model, DecodePlan decode_plan)
    : decode_program_(std::move(decode_plan.decode_program)),
      executable_(*device.backend, decode_program_.program, std::move(decode_plan.plan)),
      vocab_size_(model.config.vocab_size),
      window_stride_(decode_plan.limits.window_stride),
      max_new_tokens_(decode_plan.limits.max_new_tokens),
      is_async_(device.is_gpu()),
      slots_(decode_program_.kv_cache.slot_count),
      logits_(decode_program_.sample_op ? 0 : decode_program_.logits.size()),
      host_tokens_(decode_program_.sample_op ? decode_program_.sample_op->sequences.size() : 0) {
  load_or_init_weights(model, decode_program_, executable_);
}

void Decoder::start_sequence(i64 slot, std::span<const i32> prompt, u64 rng_key) {
  const std::span prompt_window = prompt.last(std::min(std::ssize(prompt), decode_program_.kv_cache.max_seq_len));
  slots_[slot] = {.window = {prompt_window.begin(), prompt_window.end()},
                  .rng_key = rng_key,
                  .remaining_token_count = max_new_tokens_};
  queue_state_.reset();
}

void Decoder::append_token(i64 slot, i32 token) {
  Slot& slot_state = slots_[slot];
  if (!decode_program_.sample_op || token != get_sampled_token(slot)) queue_state_.reset();
  if (std::ssize(slot_state.window) == decode_program_.kv_cache.max_seq_len) {
    // Positions are absolute, so shifting the window invalidates the whole KV cache.
    slot_state.window.erase(slot_state.window.begin(), slot_state.window.begin() + window_stride_);
    slot_state.cached_token_count = 0;
    // Otherwise reused positions would repeat their random numbers.
    slot_state.rng_key = random_bits(slot_state.rng_key, -1);
    queue_state_.reset();
  }
  slot_state.window.push_back(token);
  --slot_state.remaining_token_count;
}

void Decoder::copy_slot(i64 slot, i64 source_slot) {
  slots_[slot] = slots_[source_slot];
  slots_[slot].source_slot = source_slot;
  queue_state_.reset();
}

void Decoder::run_decode_step() {
  if (!queue_state_ || queue_state_->consumed_steps == queue_state_->max_steps) restart_queue();
  for (Slot& slot_state : slots_) slot_state.cached_token_count = std::ssize(slot_state.window);
  ++queue_state_->consumed_steps;
  if (decode_program_.sample_op) return download_sampled_tokens();
  executable_.run_graph(decode_program_.decode_step);
  executable_.download_async(decode_program_.logits, std::span(logits_))();
}

i32 Decoder::get_sampled_token(i64 slot) const {
  const i32 token =
      host_tokens_[slot * decode_program_.sample_op->sequences.column_count + std::ssize(slots_[slot].window)];
  if (token == kNoToken) throw_non_finite_logits_error();
  return token;
}

std::span<float> Decoder::get_logits(i64 slot) {
  return std::span(logits_).subspan(slot * decode_program_.logits.column_count, vocab_size_);
}

void Decoder::prefill_pending() {
  const auto& prefill_graphs = decode_program_.prefill_graphs;
  std::vector<std::vector<i64>> slots_by_graph(prefill_graphs.size());
  std::optional<i64> last_prefilled_slot;
  for (i64 slot = 0; slot < get_slot_count(); ++slot) {
    Slot& slot_state = slots_[slot];
    const i64 prefill_length = std::ssize(slot_state.window) - 1;
    if (slot_state.cached_token_count >= prefill_length) continue;
    slot_state.cached_token_count = prefill_length;
    // Samples of the same prompt share one prefill.
    if (last_prefilled_slot && slots_[*last_prefilled_slot].window == slot_state.window) {
      slot_state.source_slot = last_prefilled_slot;
      continue;
    }
    const auto graph_it = std::find_if(prefill_graphs.begin(), prefill_graphs.end(),
                                       [&](const auto& graph) { return graph.batch_inputs.seq_len >= prefill_length; });
    if (graph_it == prefill_graphs.end())
      throw_runtime_error("no prefill graph was planned for a sequence of {} tokens", prefill_length + 1);
    slots_by_graph[graph_it - prefill_graphs.begin()].push_back(slot);
    last_prefilled_slot = slot;
  }
  for (size_t i = 0; i < prefill_graphs.size(); ++i) {
    for (std::span<const i64> remaining_slots = slots_by_graph[i]; !remaining_slots.empty();) {
      const i64 batch_size = std::min(prefill_graphs[i].batch_inputs.batch_size, std::ssize(remaining_slots));
      run_prefill(prefill_graphs[i], remaining_slots.first(batch_size));
      remaining_slots = remaining_slots.subspan(batch_size);
    }
  }
}

void Decoder::run_prefill(const DecodeProgram::PrefillGraph& prefill_graph, std::span<const i64> slot_indices) {
  // The KV cache entries of padding tokens lie past the sequence end, and are overwritten before they are attended to.
  std::vector<i32> tokens(prefill_graph.batch_inputs.tokens.size());
  std::vector<i32> cache_slots(prefill_graph.batch_inputs.batch_size, kNoSlot);
  for (size_t sequence_index = 0; sequence_index < slot_indices.size(); ++sequence_index) {
    const Slot& slot_state = slots_[slot_indices[sequence_index]];
    std::copy_n(slot_state.window.begin(), slot_state.cached_token_count,
                &tokens[sequence_index * prefill_graph.batch_inputs.seq_len]);
    cache_slots[sequence_index] = static_cast<i32>(slot_indices[sequence_index]);
  }
  executable_.upload(prefill_graph.batch_inputs.tokens, std::span(tokens));
  executable_.upload(prefill_graph.batch_inputs.slots, std::span(cache_slots));
  executable_.run_graph(prefill_graph.graph_id);
}

void Decoder::copy_pending_kv_caches() {
  if (std::none_of(slots_.begin(), slots_.end(),
                   [](const Slot& slot_state) { return slot_state.source_slot.has_value(); }))
    return;
  std::vector<i32> copy_arguments(2 * get_slot_count());
  for (i64 slot = 0; slot < get_slot_count(); ++slot) {
    copy_arguments[slot] = static_cast<i32>(std::exchange(slots_[slot].source_slot, std::nullopt).value_or(slot));
    copy_arguments[get_slot_count() + slot] = static_cast<i32>(slots_[slot].cached_token_count);
  }
  executable_.upload(decode_program_.kv_copy_arguments, std::span(copy_arguments));
  executable_.run_graph(decode_program_.copy_kv_cache);
}

void Decoder::restart_queue() {
  copy_pending_kv_caches();
  prefill_pending();
  copy_pending_kv_caches();
  queue_state_ = DecodeQueueState{.max_steps = 1};
  std::vector<i32> inputs(decode_program_.input_buffer.size());  // An empty slot decodes token 0 at position 0.
  for (i64 slot = 0; slot < get_slot_count(); ++slot) {
    const Slot& slot_state = slots_[slot];
    if (slot_state.window.empty()) continue;
    const auto get_slot_input = [&](const Tensor& tensor) {
      return &inputs[tensor.slice_rows(slot, 1).offset / sizeof(i32)];
    };
    const i64 position = std::ssize(slot_state.window) - 1;
    *get_slot_input(decode_program_.batch_inputs.tokens) = slot_state.window.back();
    *get_slot_input(decode_program_.batch_inputs.positions) = static_cast<i32>(position);
    std::copy(slot_state.window.begin(), slot_state.window.end(),
              get_slot_input(decode_program_.batch_inputs.sequences));
    if (!decode_program_.sample_op) continue;
    const i64 step_count =
        std::clamp<i64>(slot_state.remaining_token_count, 1, decode_program_.kv_cache.max_seq_len - position);
    queue_state_->max_steps = std::max(queue_state_->max_steps, step_count);
    *get_slot_input(decode_program_.sample_op->max_positions) = static_cast<i32>(position + step_count - 1);
    std::memcpy(get_slot_input(decode_program_.sample_op->rng_keys), &slot_state.rng_key, sizeof slot_state.rng_key);
  }
  executable_.upload(decode_program_.input_buffer, std::span(inputs));
}

void Decoder::download_sampled_tokens() {
  auto& [consumed_steps, downloaded_steps, enqueued_steps, max_steps, step_batches] = *queue_state_;
  if (downloaded_steps >= consumed_steps) return;
  // One step batch runs while the caller consumes the previous one. The size grows slowly, so that frequent restarts
  // discard few steps.
  const bool enqueue_ahead = is_async_ && consumed_steps > 1;
  const i64 step_batch_size = enqueue_ahead ? std::clamp<i64>(consumed_steps / 4, 1, kMaxStepBatchSize) : 1;
  while (step_batches.size() < (enqueue_ahead ? 2U : 1U) && enqueued_steps < max_steps) {
    const i64 step_count = std::min(step_batch_size, max_steps - enqueued_steps);
    for (i64 i = 0; i < step_count; ++i) executable_.run_graph(decode_program_.decode_step);
    enqueued_steps += step_count;
    step_batches.push_back(
        {enqueued_steps, executable_.download_async(decode_program_.sample_op->sequences, std::span(host_tokens_))});
  }
  step_batches.front().wait_for_download();
  downloaded_steps = step_batches.front().end_step;
  step_batches.pop_front();
}

}  // namespace kiln
