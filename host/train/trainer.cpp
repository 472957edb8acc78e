#include "train/trainer.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/clock.hpp"
#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/trace_range.hpp"
#include "math/fp8.h"

namespace kiln {

Trainer::Trainer(const Device& device, const Model& model, const BatchShape& batch_shape,
                 const OptimizerSettings& optimizer_settings, u64 seed)
    : Trainer(device, plan_training(model.config, batch_shape, device, seed, optimizer_settings), optimizer_settings,
              seed) {
  load_or_init_weights(model, training_program_, executable_);
  check_weights_match_across_ranks();
  if (training_program_.fp8_scales) executable_.run_graph(training_program_.update_fp8_scales);
}

Trainer::Trainer(const Device& device, TrainingPlan training_plan, const OptimizerSettings& optimizer_settings,
                 u64 seed)
    : process_group_(*device.process_group),
      training_program_(std::move(training_plan.training_program)),
      executable_(*device.backend, training_program_.program, std::move(training_plan.plan)),
      optimizer_settings_(optimizer_settings),
      seed_(seed),
      is_async_(device.is_gpu()),
      host_input_buffer_(training_program_.program.view_buffer(training_program_.batch_inputs.tokens).size()) {}

void Trainer::run_steps(i64 first_step, i64 last_step, const std::function<Batch(i64)>& get_batch,
                        const std::function<bool(const StepResult&)>& on_step_end) {
  Stopwatch stopwatch;
  std::deque<std::function<StepResult()>> pending_steps;
  std::deque<double> step_durations;  // With FP8, enqueue_step blocks on the micro-steps, so a step is timed there.
  bool should_continue = true;
  process_group_.enable_progress_timeout();
  for (i64 next_step = first_step; (should_continue && next_step <= last_step) || !pending_steps.empty();) {
    if (should_continue && next_step <= last_step && pending_steps.size() < (is_async_ ? 2U : 1U)) {
      const Batch batch = [&] {
        const TraceRange trace_range("data");
        return get_batch(next_step);
      }();
      pending_steps.push_back(enqueue_step(next_step, batch));
      if (training_program_.fp8_scales) step_durations.push_back(stopwatch.restart());
      ++next_step;
      continue;
    }
    StepResult result = pending_steps.front()();
    pending_steps.pop_front();
    if (!training_program_.fp8_scales) step_durations.push_back(stopwatch.restart());
    result.duration_seconds = step_durations.front();
    step_durations.pop_front();
    should_continue = !process_group_.all_reduce_any(!on_step_end(result)) && should_continue;
  }
}

std::function<StepResult()> Trainer::enqueue_step(i64 step, const Batch& batch) {
  const TraceRange trace_range("step");
  StepState step_state = optimizer_settings_.make_step_state(step);
  step_state.seed = seed_;
  // The loss is averaged over the targets of all ranks, and all ranks run the same number of micro-steps.
  i64 global_target_count = 0;
  i64 micro_batch_count = 1;
  const auto counts_by_rank = process_group_.all_gather(std::array{batch.get_batch_size(), batch.count_loss_tokens()});
  for (i64 rank = 0; rank < process_group_.get_world_size(); ++rank) {
    const auto [local_batch_size, local_target_count] = counts_by_rank[rank];
    if (rank < process_group_.get_rank()) step_state.first_sequence_index += local_batch_size;
    global_target_count += local_target_count;
    micro_batch_count =
        std::max(micro_batch_count, ceil_div(local_batch_size, training_program_.batch_inputs.batch_size));
  }
  const auto loss_denominator = static_cast<double>(std::max<i64>(global_target_count, 1));
  step_state.inv_target_count = static_cast<float>(1 / loss_denominator);
  const auto run_forward_backward = [&] { run_micro_steps(batch, step_state, micro_batch_count); };
  run_forward_backward();
  const auto fp8_retries = training_program_.fp8_scales
                               ? std::optional(retry_until_fp8_scales_valid(run_forward_backward, step))
                               : std::nullopt;
  executable_.run_graph(training_program_.optimizer_step);
  if (training_program_.ema) {
    const float ema_update_rate = optimizer_settings_.get_ema_update_rate(step);
    executable_.upload(training_program_.ema->ema_update_rate, std::span(&ema_update_rate, 1));
    executable_.run_graph(training_program_.ema->update);
  }

  const auto step_stats = std::make_shared<TrainingProgram::StepStats>();
  return [=, wait_for_step_stats =
                 executable_.download_async(training_program_.step_stats, std::span(step_stats.get(), 1))] {
    wait_for_step_stats();
    return StepResult{.step = step,
                      .loss = step_stats->loss_sum / loss_denominator,
                      .gradient_norm = std::sqrt(step_stats->grad_norm_squared),
                      .fp8_retries = fp8_retries};
  };
}

void Trainer::run_micro_steps(const Batch& batch, const StepState& step_state, i64 micro_batch_count) {
  for (i64 i = 0; i < micro_batch_count; ++i) {
    upload_micro_batch(batch, i * training_program_.batch_inputs.batch_size, step_state);
    executable_.run_graph(training_program_.get_micro_step_graph(i, micro_batch_count));
  }
}

Fp8RetryStats Trainer::retry_until_fp8_scales_valid(const Runnable& rerun_micro_steps, i64 step) {
  // An invalid scale can mask invalid scales downstream, so each retry may fix only one more tensor.
  const UpdateFp8Scales& scale_update_op = training_program_.fp8_scales->get_update_op();
  for (Fp8RetryStats retries;
       retries.retry_count <= scale_update_op.forward_scales.row_count + scale_update_op.gradient_scales.row_count;
       ++retries.retry_count) {
    Fp8ScaleStatus scale_status{};
    executable_.run_graph(training_program_.update_fp8_scales);
    executable_.download_async(scale_update_op.status, std::span(&scale_status, 1))();
    if (scale_status.saturated_count + scale_status.underflow_count == 0) return retries;
    retries.saturated_count = std::max(retries.saturated_count, static_cast<i64>(scale_status.saturated_count));
    rerun_micro_steps();
  }
  throw_runtime_error("the FP8 scales of step {} do not converge; use another --precision", step);
}

double Trainer::compute_mean_loss(const TokenDataset& dataset) {
  return compute_loss_sum(dataset) / static_cast<double>(dataset.count_loss_tokens());
}

double Trainer::compute_loss_sum(const TokenDataset& dataset) {
  const BatchInputs& batch_inputs = training_program_.batch_inputs;
  double local_loss_sum = 0;
  const auto [offset, count] = process_group_.get_shard(ceil_div(dataset.size() - 1, batch_inputs.seq_len));
  for (i64 sequence_index = 0; sequence_index < count; sequence_index += batch_inputs.batch_size) {
    upload_micro_batch(make_sequential_batch(dataset, batch_inputs.seq_len, offset + sequence_index,
                                             std::min(batch_inputs.batch_size, count - sequence_index)),
                       0, {});
    executable_.run_graph(training_program_.eval_loss);
    local_loss_sum += executable_.download(training_program_.step_stats).front();
  }
  const std::vector<double> loss_sums_by_rank = process_group_.all_gather(local_loss_sum);
  return std::accumulate(loss_sums_by_rank.begin(), loss_sums_by_rank.end(), 0.0);
}

void Trainer::run_with_ema_weights(const std::function<void()>& callback) {
  if (training_program_.ema) {
    executable_.run_graph(training_program_.ema->swap_weights);
  } else {
    for (const ParameterRegistry::Group& group : training_program_.parameters.get_groups())
      gather_and_download(group.master, {});
  }
  callback();
  if (training_program_.ema) executable_.run_graph(training_program_.ema->swap_weights);
}

void Trainer::gather_and_download(const Tensor& buffer, std::span<float> destination) const {
  const OptimizerSharding& sharding = training_program_.sharding;
  const auto gather_it = sharding.get_gather_graphs().find(buffer.buffer_index);
  const Tensor& gathered_buffer = gather_it != sharding.get_gather_graphs().end() ? gather_it->second.result : buffer;
  if (gather_it != sharding.get_gather_graphs().end()) executable_.run_graph(gather_it->second.graph_id);
  if (!destination.empty()) executable_.download_async(gathered_buffer, destination)();
  // Sharded optimizer state is gathered into the gradient buffer, which must be zero again for the next step.
  if (gathered_buffer.buffer_index != buffer.buffer_index) executable_.run_graph(sharding.get_zero_gradients_graph());
}

void Trainer::check_weights_match_across_ranks() const {
  if (process_group_.get_world_size() == 1) return;
  std::string parameter_hashes;
  for (const Parameter& parameter : training_program_.parameters.get_all()) {
    std::vector<std::byte> bytes(parameter.compute_weight.get_size_bytes());
    executable_.download_async(parameter.compute_weight, std::span(bytes))();
    parameter_hashes += compute_hash(to_byte_view(std::span(bytes)));
  }
  process_group_.check_equal_across_ranks({{"the weights", compute_hash(parameter_hashes)}});
}

void Trainer::upload_micro_batch(const Batch& batch, i64 sequence_offset, StepState step_state) {
  step_state.first_sequence_index += sequence_offset;
  const BatchInputs& batch_inputs = training_program_.batch_inputs;
  const auto get_host_view = [&](const Tensor& tensor) {
    return std::span(host_input_buffer_).subspan(tensor.offset / sizeof(i32), tensor.size());
  };
  // A partial last micro-batch is padded with kIgnoreIndex targets, which do not affect the loss or its gradient.
  const auto copy_with_padding = [&](const std::vector<i32>& values, const Tensor& tensor, i32 pad_value) {
    const i64 token_offset = std::min(sequence_offset, batch.get_batch_size()) * batch_inputs.seq_len;
    const std::span<i32> destination = get_host_view(tensor);
    std::fill(std::copy_n(values.begin() + token_offset, std::min(std::ssize(values) - token_offset, tensor.size()),
                          destination.begin()),
              destination.end(), pad_value);
  };
  std::memcpy(host_input_buffer_.data(), &step_state, sizeof step_state);
  copy_with_padding(batch.inputs, batch_inputs.tokens, 0);
  copy_with_padding(batch.targets, batch_inputs.targets, kIgnoreIndex);
  argsort_tokens(get_host_view(batch_inputs.tokens), get_host_view(batch_inputs.sorted_token_indices));
  executable_.upload(batch_inputs.state, std::span(host_input_buffer_));
}

}  // namespace kiln
