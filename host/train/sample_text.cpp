#include "train/sample_text.hpp"

#include "inference/generate.hpp"

namespace kiln {
namespace {

constexpr double kTemperature = 0.8;

Model download_model(const Trainer& trainer, const ModelConfig& config) {
  const auto host_weights = std::make_shared<std::deque<std::vector<float>>>();
  StoredTensors tensors;
  for (const Parameter& parameter : trainer.get_program().parameters.get_all()) {
    host_weights->push_back(trainer.get_executable().download(parameter.view_unpadded(parameter.master)));
    tensors[parameter.name] = {"F32", get_parameter_shape(parameter, WeightLayout::out_by_in),
                               to_byte_view(std::span(host_weights->back()))};
  }
  return {.config = config,
          .weights = std::make_shared<Weights>(host_weights, std::move(tensors), WeightLayout::out_by_in)};
}

}  // namespace

std::string generate_sample_text(const Device& device, const Trainer& trainer, const ModelConfig& config,
                                 const Tokenizer& tokenizer, const TrainSettings& settings) {
  const GeneratorSettings generator_settings{{.stop_criteria = {settings.sample_token_count},
                                              .sampling = {.temperature = kTemperature},
                                              .seed = settings.seed}};
  Generator generator(device, download_model(trainer, config), &tokenizer,
                      encode_prompts({settings.sample_prompt}, tokenizer, config), generator_settings);
  return generator.run([](const TextDelta&) {}).front().text;
}

}  // namespace kiln
