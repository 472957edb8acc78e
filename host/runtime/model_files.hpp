// Resolves `--model`, loads weights into a program's parameters, and saves directories that `transformers` can load.
#pragma once

#include "formats/llmc.hpp"
#include "formats/weights.hpp"
#include "graph/executable.hpp"
#include "model/training_program.hpp"
#include "tokenizer/tokenizer.hpp"

namespace kiln {

struct Model {
  std::string name;
  ModelConfig config;
  fs::path directory;                      // The weights' local or hub cache directory. Otherwise empty.
  std::shared_ptr<const Weights> weights;  // Null if the weights are to be randomly initialized.
};

/// `name` is a preset, a model config file, a model directory, an llm.c model file or a hub name. The weights are
/// validated against the config and memory-mapped, but not read.
Model open_model(const std::string& name);

/// Like open_model, but throws if the model has no weights.
Model open_pretrained_model(const std::string& name);

/// Uploads the model's weights, or initializes them randomly if it has none, then casts them to the compute dtype.
void load_or_init_weights(const Model& model, const ModelProgram& program, const Executable& executable);

/// Returns the unpadded shape of `parameter` in a file that stores matrices in `layout`.
Shape get_parameter_shape(const Parameter& parameter, WeightLayout layout);

/// Uploads `source`, or its transpose, to `destination`. `scratch` is the buffer for `StoredTensor::for_each_chunk`.
void upload_stored_tensor(const StoredTensor& source, bool transpose, Tensor destination, std::vector<float>& scratch,
                          const Executable& executable);

/// Writes config.json, model.safetensors and, if it is not null, `tokenizer` to `directory`.
void save_model(const fs::path& directory, const ModelConfig& config, const ParameterRegistry& parameters,
                const Executable& executable, const Tokenizer* tokenizer);

/// Like save_model, for weights in host memory. Returns the hash of the weights file.
std::string export_model_directory(const fs::path& directory, const Model& model, DType dtype,
                                   const Tokenizer* tokenizer);

void export_llmc_file(const fs::path& path, const Model& model, DType dtype);

/// Throws if an llm.c file header cannot represent `config`.
LlmcConfig to_llmc_sizes(const ModelConfig& config);

}  // namespace kiln
