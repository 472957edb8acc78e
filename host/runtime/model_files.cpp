#include "runtime/model_files.hpp"

#include <fmt/ranges.h>

#include "base/error.hpp"
#include "base/json.hpp"
#include "base/text.hpp"
#include "checkpoint/run_directory.hpp"
#include "formats/llmc_header.hpp"

namespace kiln {
namespace {

constexpr const char* kTokenEmbeddingName = "wte.weight";
constexpr const char* kLmHeadName = "lm_head.weight";

std::deque<Parameter> list_parameters(const ModelConfig& config) {
  return LogitsProgram(config, {.batch_size = 1, .seq_len = 1}, 0).parameters.get_all();
}

bool is_transposed(const Parameter& parameter, WeightLayout layout) {
  return parameter.saved_transposed && layout == WeightLayout::in_by_out;
}

const StoredTensor& get_stored_tensor(const Model& model, const Parameter& parameter) {
  const StoredTensors& tensors = model.weights->get_tensors();
  auto it = tensors.find(parameter.name);
  // A file with tied embeddings may store the tensor under either name.
  if (it == tensors.end() && parameter.name == kTokenEmbeddingName && model.config.tie_word_embeddings)
    it = tensors.find(kLmHeadName);
  if (it == tensors.end()) throw_invalid_input("missing tensor {}", parameter.name);
  if (const Shape expected_shape = get_parameter_shape(parameter, model.weights->get_layout());
      it->second.shape != expected_shape) {
    throw_invalid_input("{} has shape {}, but {} requires {}", it->first, it->second.shape, kConfigFileName,
                        expected_shape);
  }
  with_error_context(it->first, [&] { it->second.check_float_dtype(); });
  return it->second;
}

/// Returns the model's weights, for saving to a file that stores matrices in `layout`.
std::vector<TensorToSave> list_tensors_to_save(const Model& model, WeightLayout layout) {
  std::vector<TensorToSave> tensors;
  for (const Parameter& parameter : list_parameters(model.config)) {
    tensors.push_back({parameter.name, get_parameter_shape(parameter, layout),
                       [tensor = get_stored_tensor(model, parameter)] { return tensor; },
                       parameter.saved_transposed && layout != model.weights->get_layout()});
  }
  return tensors;
}

void validate_weights(const Model& model) {
  StoredTensors unused_tensors = model.weights->get_tensors();
  for (const Parameter& parameter : list_parameters(model.config)) {
    const StoredTensor& tensor = get_stored_tensor(model, parameter);
    unused_tensors.erase(parameter.name);
    if (parameter.name != kTokenEmbeddingName || !model.config.tie_word_embeddings ||
        !unused_tensors.contains(kLmHeadName))
      continue;
    if (unused_tensors.at(kLmHeadName).bytes != tensor.bytes) {
      throw_invalid_input("{} differs from {}; set tie_word_embeddings to false in {}", kLmHeadName,
                          kTokenEmbeddingName, kConfigFileName);
    }
    unused_tensors.erase(kLmHeadName);
  }
  for (const auto& entry : unused_tensors) {
    // The head of another task can be ignored. An extra tensor in a layer or the LM head would change the output.
    if (entry.first.starts_with("h.") || entry.first.starts_with("lm_head.")) {
      throw_invalid_input("the weights contain {}, which does not belong to the {} GPT-2 layers specified in {}",
                          format_json_value(entry.first), model.config.num_layers, kConfigFileName);
    }
    log_info("{}: ignoring {}, which is not a language model tensor", model.name, format_json_value(entry.first));
  }
}

ModelConfig read_model_config(const fs::path& path, UnknownKeyPolicy unknown_key_policy) {
  const Json config_json = read_json_object(path);
  return with_error_context(path.string(), [&] { return parse_model_config(config_json, unknown_key_policy); });
}

Model open_model_with_weights(const std::string& name, const ModelConfig& config, const fs::path& directory) {
  Model model{name, config, directory, std::make_shared<Weights>(directory)};
  with_error_context(name, [&] { validate_weights(model); });
  return model;
}

Model open_model_directory(const std::string& name) {
  const fs::path directory = resolve_model_directory(name);
  if (!fs::exists(directory / kConfigFileName)) {
    throw_invalid_input("{} contains no {}; specify a model directory, a checkpoint, or a run that has saved one", name,
                        kConfigFileName);
  }
  return open_model_with_weights(name, read_model_config(directory / kConfigFileName, UnknownKeyPolicy::ignore),
                                 directory);
}

Model open_hub_model(const std::string& name) {
  HubRepository repository(name);
  if (!repository.download_file(kConfigFileName)) repository.throw_missing_file(kConfigFileName);
  // Parse the config first, to reject an unsupported architecture before downloading its weights.
  const ModelConfig config =
      read_model_config(repository.get_snapshot_directory() / kConfigFileName, UnknownKeyPolicy::ignore);
  with_error_context(name, [&] { download_weights(repository); });
  return open_model_with_weights(name, config, repository.get_snapshot_directory());
}

ModelConfig to_model_config(const LlmcConfig& sizes) {
  return parse_model_config({{"n_positions", sizes.max_seq_len},
                             {"vocab_size", sizes.vocab_size},
                             {"n_layer", sizes.num_layers},
                             {"n_head", sizes.num_heads},
                             {"n_embd", sizes.hidden_size}});
}

Model open_model_file(const std::string& name) {
  if (name.ends_with(".safetensors"))
    throw_invalid_input("--model {} contains only weights; specify its directory", name);
  const auto file = fs::is_regular_file(name) ? std::make_shared<MappedFile>(name) : nullptr;
  if (file && (file->get_bytes().starts_with("PK\3\4") || file->get_bytes().starts_with("\x80\2"))) {
    throw_invalid_input(
        "{} is a PyTorch pickle, which can run code and which kiln does not read; save it as safetensors", name);
  }
  if (!file || !(is_llmc_file(file->get_bytes()) || name.ends_with(".bin"))) {
    return {name, read_model_config(name, UnknownKeyPolicy::reject)};
  }
  return with_error_context(name, [&] {
    LlmcModel llmc_model = parse_llmc_model(file->get_bytes());
    return Model{name,
                 to_model_config(llmc_model.config),
                 {},
                 std::make_shared<Weights>(file, std::move(llmc_model.tensors), WeightLayout::out_by_in)};
  });
}

std::string write_model_directory(const fs::path& directory, const ModelConfig& config,
                                  std::vector<TensorToSave> tensors, DType dtype, const Tokenizer* tokenizer) {
  Json config_json = to_config_json(config);
  config_json["bos_token_id"] = tokenizer != nullptr ? Json(tokenizer->get_bos_id()) : Json();
  config_json["eos_token_id"] = tokenizer != nullptr ? Json(tokenizer->get_eos_id()) : Json();
  write_file(directory / kConfigFileName, serialize_json(config_json) + '\n');
  if (tokenizer != nullptr) tokenizer->save(directory);

  for (TensorToSave& tensor : tensors) {
    if (tensor.name != kLmHeadName) tensor.name.insert(0, "transformer.");
  }
  return write_safetensors(directory / kWeightsFileName, tensors, dtype);
}

}  // namespace

Shape get_parameter_shape(const Parameter& parameter, WeightLayout layout) {
  if (!parameter.is_matrix()) return {parameter.column_count};
  return is_transposed(parameter, layout) ? Shape{parameter.column_count, parameter.row_count}
                                          : Shape{parameter.row_count, parameter.column_count};
}

Model open_model(const std::string& name) {
  if (const auto preset = find_preset(name)) return {name, *preset};
  if (is_hub_model_id(name)) return open_hub_model(name);
  if (fs::exists(name)) return fs::is_directory(name) ? open_model_directory(name) : open_model_file(name);
  std::vector<std::string> known_names = get_preset_names();
  for (const std::string& short_name : list_short_model_ids()) known_names.push_back(short_name);
  throw_invalid_input("--model {} is not a file, directory, preset or Hub model ID (OWNER/NAME); {}", name,
                      format_suggestion(name, known_names));
}

Model open_pretrained_model(const std::string& name) {
  constexpr const char* kHint = "specify gpt2, or a model directory such as one written by `kiln train`";
  if (name.empty()) throw_invalid_input("--model is required; {}", kHint);
  Model model = open_model(name);
  if (!model.weights) throw_invalid_input("--model {} has no weights; {}", name, kHint);
  return model;
}

void load_or_init_weights(const Model& model, const ModelProgram& program, const Executable& executable) {
  if (model.weights) {
    std::vector<float> scratch;
    for (const Parameter& parameter : program.parameters.get_all()) {
      upload_stored_tensor(get_stored_tensor(model, parameter), is_transposed(parameter, model.weights->get_layout()),
                           parameter.master, scratch, executable);
    }
  } else {
    executable.run_graph(program.init_weights);
  }
  executable.run_graph(program.cast_weights);
}

void upload_stored_tensor(const StoredTensor& source, bool transpose, Tensor destination, std::vector<float>& scratch,
                          const Executable& executable) {
  // On a GPU, the upload of one chunk overlaps with the conversion of the next.
  source.for_each_chunk(transpose, scratch, [&](std::string_view chunk) {
    executable.upload(destination, std::span(chunk));
    destination.offset += std::ssize(chunk);
  });
}

void save_model(const fs::path& directory, const ModelConfig& config, const ParameterRegistry& parameters,
                const Executable& executable, const Tokenizer* tokenizer) {
  std::vector<float> scratch;  // Reused for all tensors, to avoid page faults on new memory.
  std::vector<TensorToSave> tensors;
  for (const Parameter& parameter : parameters.get_all()) {
    const auto download_tensor = [&] {
      const Tensor master_weight = parameter.view_unpadded(parameter.master);
      scratch.resize(std::max<size_t>(scratch.size(), master_weight.size()));
      const std::span values(scratch.data(), master_weight.size());
      executable.download_async(master_weight, values)();
      return make_float_tensor_view(values, get_parameter_shape(parameter, WeightLayout::out_by_in));
    };
    tensors.push_back({parameter.name, get_parameter_shape(parameter, WeightLayout::in_by_out), download_tensor,
                       parameter.saved_transposed});
  }
  write_model_directory(directory, config, std::move(tensors), DType::f32, tokenizer);
}

std::string export_model_directory(const fs::path& directory, const Model& model, DType dtype,
                                   const Tokenizer* tokenizer) {
  return write_model_directory(directory, model.config, list_tensors_to_save(model, WeightLayout::in_by_out), dtype,
                               tokenizer);
}

void export_llmc_file(const fs::path& path, const Model& model, DType dtype) {
  const LlmcConfig sizes = to_llmc_sizes(model.config);
  write_llmc_model(path, sizes, dtype, list_tensors_to_save(model, WeightLayout::out_by_in));
}

LlmcConfig to_llmc_sizes(const ModelConfig& config) {
  const LlmcConfig sizes{config.max_seq_len, config.vocab_size, config.num_layers, config.num_heads,
                         config.hidden_size};
  if (!config.is_gpt2())
    throw_invalid_input("the model uses architecture options beyond GPT-2, which llm.c files cannot store");
  const Json actual_json = to_config_json(config);
  const Json implied_json = to_config_json(to_model_config(sizes));
  for (const auto& item : actual_json.items()) {
    const bool is_training_only =
        item.key().ends_with("_pdrop") || item.key() == "initializer_range" || item.key() == "zero_init_projections";
    if (!is_training_only && item.value() != implied_json[item.key()]) {
      throw_invalid_input("the model's {} is {}, but llm.c files only support {}", item.key(),
                          format_json_value(item.value()), format_json_value(implied_json[item.key()]));
    }
  }
  return sizes;
}

}  // namespace kiln
