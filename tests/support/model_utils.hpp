#pragma once

#include "bench/train_benchmark.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {

inline StepResult run_step(Trainer& trainer, i64 step, const Batch& batch) {
  StepResult result;
  trainer.run_steps(
      step, step, [&](i64) { return batch; },
      [&](const StepResult& step_result) {
        result = step_result;
        return true;
      });
  return result;
}

using NamedTensors = std::map<std::string, std::vector<float>>;

/// Reads `member` (`master` or `gradient`) of every parameter, unpadded and in the layout of saved model files.
inline NamedTensors read_parameters(const Trainer& trainer, Tensor Parameter::*member) {
  NamedTensors values;
  for (const Parameter& parameter : trainer.get_program().parameters.get_all()) {
    const std::vector<float> raw_values = trainer.get_executable().download(parameter.view_unpadded(parameter.*member));
    values[parameter.name] = make_float_tensor_view(raw_values, get_parameter_shape(parameter, WeightLayout::out_by_in))
                                 .to_floats(parameter.saved_transposed);
  }
  return values;
}

/// Runs a forward pass and returns logits of shape [batch_size * seq_len, vocab_size], without vocabulary padding.
inline std::vector<float> compute_logits(const Device& device, const Model& model, const Batch& batch) {
  const LogitsProgram logits_program(model.config, {batch.get_batch_size(), batch.seq_len, device.precision}, 1);
  const Executable executable(*device.backend, logits_program.program,
                              make_plan(logits_program.program, device.variant_registry));
  load_or_init_weights(model, logits_program, executable);
  executable.upload(logits_program.batch_inputs.tokens, std::span(batch.inputs));
  executable.run_graph(logits_program.forward);
  const std::vector<float> padded_logits = executable.download(logits_program.logits);
  std::vector<float> logits;
  for (auto row = padded_logits.begin(); row != padded_logits.end(); row += logits_program.logits.column_count) {
    logits.insert(logits.end(), row, row + model.config.vocab_size);
  }
  return logits;
}

}  // namespace kiln::test
