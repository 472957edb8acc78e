#include "eval/verify.hpp"

#include <cmath>

#include "base/error.hpp"
#include "base/statistics.hpp"
#include "train/trainer.hpp"

namespace kiln {
namespace {

struct Tolerances {
  double logits, loss, gradient;
};

/// The debug state has its own rounding error: for pretrained GPT-2, PyTorch's fp32 gradients differ from its fp64
/// gradients by up to 5e-3.
constexpr Tolerances kFp32Tolerances{.logits = 1e-5, .loss = 1e-5, .gradient = 1e-2};
constexpr Tolerances kLowPrecisionTolerances{.logits = 2e-2, .loss = 1e-2, .gradient = 0.2};

TensorComparison compare_tensors(const std::string& name, std::span<const float> actual,
                                 std::span<const float> expected, double tolerance) {
  const ErrorStatistics statistics = compare_values(actual, expected);
  return {.name = name,
          .relative_error = statistics.get_relative_error(),
          .max_abs_error = statistics.max_abs_error,
          .tolerance = tolerance};
}

/// Runs one sequence at a time, because the padded logits of the whole batch may not fit in device memory.
std::vector<float> compute_logits(const LlmcDebugState& debug_state, const Model& model, const Device& device) {
  const LogitsProgram logits_program(model.config, {1, debug_state.seq_len, device.precision}, 0);
  const Executable executable(*device.backend, logits_program.program,
                              make_plan(logits_program.program, device.variant_registry));
  load_or_init_weights(model, logits_program, executable);
  std::vector<float> logits;
  for (i64 sequence_index = 0; sequence_index < debug_state.batch_size; ++sequence_index) {
    executable.upload(logits_program.batch_inputs.tokens,
                      std::span(debug_state.inputs).subspan(sequence_index * debug_state.seq_len, debug_state.seq_len));
    executable.run_graph(logits_program.forward);
    for (i64 position = 0; position < debug_state.seq_len; ++position) {
      const std::vector<float> padded_logits = executable.download(logits_program.logits.slice_rows(position, 1));
      logits.insert(logits.end(), padded_logits.begin(), padded_logits.begin() + model.config.vocab_size);
    }
  }
  return logits;
}

}  // namespace

std::vector<TensorComparison> verify_model(const VerifySettings& settings, const DeviceSettings& device_settings) {
  const MappedFile file(settings.debug_state_path);
  Model model = open_model(settings.model);
  if (!model.weights)
    throw_invalid_input("--model {} has no weights; specify the weights that the debug state was created with",
                        model.name);
  model.config.embedding_dropout = model.config.attention_dropout = model.config.residual_dropout = 0;
  const LlmcConfig sizes = to_llmc_sizes(model.config);
  const LlmcDebugState debug_state = with_error_context(
      settings.debug_state_path.string(), [&] { return parse_llmc_debug_state(file.get_bytes(), sizes); });

  const Device device = open_device(device_settings);
  Tolerances tolerances = device.precision == DType::f32 ? kFp32Tolerances : kLowPrecisionTolerances;
  if (settings.tolerance) tolerances = {*settings.tolerance, *settings.tolerance, *settings.tolerance};
  std::vector comparisons = {compare_tensors("logits", compute_logits(debug_state, model, device),
                                             debug_state.logits.to_floats(), tolerances.logits)};

  // Run one training step with a learning rate of zero, to compute the loss and the gradients.
  Trainer trainer(device, model, {.batch_size = debug_state.batch_size, .seq_len = debug_state.seq_len},
                  {.total_steps = 1}, 0);
  trainer.run_steps(
      1, 1,
      [&](i64) {
        return Batch{.seq_len = debug_state.seq_len, .inputs = debug_state.inputs, .targets = debug_state.targets};
      },
      [&](const StepResult& result) {
        const auto loss = static_cast<float>(result.loss);
        comparisons.push_back(compare_tensors("loss", {&loss, 1}, {&debug_state.loss, 1}, tolerances.loss));
        return true;
      });
  for (const Parameter& parameter : trainer.get_program().parameters.get_all()) {
    comparisons.push_back(
        compare_tensors(parameter.name, trainer.get_executable().download(parameter.view_unpadded(parameter.gradient)),
                        debug_state.gradients.at(parameter.name).to_floats(), tolerances.gradient));
  }
  return comparisons;
}

}  // namespace kiln
