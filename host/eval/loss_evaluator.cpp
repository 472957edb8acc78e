#include "eval/loss_evaluator.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.hpp"
#include "base/text.hpp"
#include "runtime/micro_batch_planner.hpp"

namespace kiln {
namespace {

EvalProgram build_eval_program_within_memory(const Device& device, const ModelConfig& config,
                                             const std::vector<MicroBatchConfig>& shapes) {
  const i64 available_bytes = get_available_memory_bytes(device);
  i64 max_batch_size = 1;
  for (const MicroBatchConfig& shape : shapes) max_batch_size = std::max(max_batch_size, shape.batch_size);
  // Scales all batch sizes in proportion, so that the largest becomes `batch_size`.
  const auto build_program = [&](i64 batch_size) {
    std::vector<MicroBatchConfig> scaled_shapes = shapes;
    for (MicroBatchConfig& shape : scaled_shapes)
      shape.batch_size = ceil_div(shape.batch_size * batch_size, max_batch_size);
    return EvalProgram(config, scaled_shapes, 1, device.int8);
  };
  const auto count_bytes = [&](const EvalProgram& eval_program) {
    return make_plan(eval_program.program, device.variant_registry).get_total_bytes();
  };
  auto largest = find_largest_fitting_plan(1, max_batch_size, build_program, [&](const EvalProgram& eval_program) {
    return count_bytes(eval_program) <= available_bytes;
  });
  if (!largest.fits) {
    throw_invalid_input("one sequence needs {}, but only {} of {} is available; use a smaller --seq or model",
                        format_bytes(count_bytes(largest.candidate)), format_bytes(available_bytes), device.name);
  }
  return std::move(largest.candidate);
}

}  // namespace

LossEvaluator::LossEvaluator(const Device& device, const Model& model, const std::vector<MicroBatchConfig>& shapes)
    : eval_program_(build_eval_program_within_memory(device, model.config, shapes)),
      executable_(*device.backend, eval_program_.program, make_plan(eval_program_.program, device.variant_registry)) {
  load_or_init_weights(model, eval_program_, executable_);
}

const EvalProgram::EvalGraph& LossEvaluator::find_bucket(i64 seq_len) const {
  for (const EvalProgram::EvalGraph& bucket : eval_program_.eval_graphs) {
    if (bucket.batch_inputs.seq_len >= seq_len) return bucket;
  }
  throw_runtime_error("no length bucket was planned for sequences of {} tokens", seq_len);
}

std::vector<double> LossEvaluator::compute_sequence_losses(Batch batch) const {
  const EvalProgram::EvalGraph& bucket = find_bucket(batch.seq_len);
  std::vector<double> sequence_losses(batch.get_batch_size());
  batch.inputs.resize(bucket.losses.size(), 0);
  batch.targets.resize(bucket.losses.size(), kIgnoreIndex);
  executable_.upload(bucket.batch_inputs.tokens, std::span(batch.inputs));
  executable_.upload(bucket.batch_inputs.targets, std::span(batch.targets));
  executable_.run_graph(bucket.graph_id);
  const std::vector<float> token_losses = executable_.download(bucket.losses);
  auto sequence_begin = token_losses.begin();
  for (double& sequence_loss : sequence_losses) {
    sequence_loss = std::accumulate(sequence_begin, sequence_begin + batch.seq_len, 0.0);
    sequence_begin += batch.seq_len;
    if (!std::isfinite(sequence_loss))
      throw_runtime_error("the model's loss is not finite; its weights may be corrupted");
  }
  return sequence_losses;
}

}  // namespace kiln
