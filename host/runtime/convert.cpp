#include "runtime/convert.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"
#include "runtime/model_tokenizer.hpp"
#include "runtime/stop_signals.hpp"

namespace kiln {
namespace {

/// Returns null if the model's default tokenizer cannot be loaded, so that the weights are still converted. An error
/// for an explicit `tokenizer_name` is rethrown.
std::shared_ptr<const Tokenizer> try_load_tokenizer(const Model& model, const std::string& tokenizer_name) {
  try {
    return load_model_tokenizer(model, tokenizer_name);
  } catch (const Error& error) {
    if (!tokenizer_name.empty()) throw;
    log_info("no tokenizer is saved in the output directory: {}", error.what());
    return nullptr;
  }
}

}  // namespace

void convert_model(const ConvertSettings& settings) {
  const fs::path extension = settings.output_path.extension();
  const bool is_llmc_output = extension == ".bin";
  if (std::ranges::count(split_string(".gguf .safetensors .pt .pth .onnx", ' '), extension.string()) > 0) {
    throw_invalid_input(
        "kiln cannot write a standalone {} file; specify a directory, or an llm.c file that ends in .bin",
        extension.string());
  }
  fs::path output_path = fs::weakly_canonical(fs::absolute(settings.output_path));
  if (!output_path.has_filename()) output_path = output_path.parent_path();
  if (fs::exists(output_path) && (is_llmc_output || !fs::is_directory(output_path) || !fs::is_empty(output_path))) {
    throw_invalid_input("{} already exists; remove it, or choose another name", settings.output_path.string());
  }
  if (is_llmc_output && !settings.tokenizer.empty())
    throw_invalid_input("an llm.c model file cannot store a tokenizer; omit --tokenizer");
  const Model model = open_model(settings.model);
  if (!model.weights)
    throw_invalid_input("{} has no weights; specify a model directory, an llm.c file or a Hub model ID", model.name);
  const auto tokenizer = is_llmc_output ? nullptr : try_load_tokenizer(model, settings.tokenizer);

  install_stop_signal_handlers();
  make_directories(output_path.parent_path());
  const TemporaryPath temporary_path(output_path);
  if (is_llmc_output) {
    export_llmc_file(temporary_path.get_path(), model, settings.dtype);
  } else {
    make_directories(temporary_path.get_path());
    export_model_directory(temporary_path.get_path(), model, settings.dtype, tokenizer.get());
  }
  throw_if_stop_requested();
  fs::rename(temporary_path.get_path(), output_path);
}

}  // namespace kiln
