#include "runtime/convert.hpp"

#include "base/json.hpp"
#include "cli/commands/commands.hpp"
#include "cli/options.hpp"

namespace kiln::cli {
namespace {

DType parse_precision(const std::string& name) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    if (name == get_name(dtype)) return dtype;
  }
  throw_invalid_input("--precision is {}; use fp32 or bf16", name);
}

void run_convert(const ConvertSettings& settings, bool json) {
  if (settings.output_path.empty())
    throw_invalid_input("convert requires an input model and an output path, as in: kiln convert gpt2 gpt2_124M.bin");
  convert_model(settings);
  fmt::print("{}\n", json ? serialize_json({{"out", settings.output_path.string()}}) : settings.output_path.string());
}

void add_convert_command(Command& root) {
  Command& command =
      root.add_subcommand("convert", "Convert between Hugging Face model directories and llm.c model files",
                          "kiln convert gpt2 gpt2_124M_bf16.bin --precision bf16");
  auto& settings = command.create_options<ConvertSettings>();
  command.add_text("IN", "", "Input model: a model directory, an llm.c .bin file or a Hugging Face Hub model ID",
                   settings.model);
  command.add_path("OUT", "", "Output path: an llm.c file if it ends in .bin, otherwise a model directory",
                   settings.output_path);
  command.add_text("--precision", "P", "Output dtype: fp32 (llm.c version 3) or bf16 (version 5) (default: fp32)",
                   [&settings](const std::string& name) { settings.dtype = parse_precision(name); });
  command.add_text("--tokenizer", "T", "Tokenizer to save in the output directory (default: the model's tokenizer)",
                   settings.tokenizer);
  auto& json = command.create_options<bool>();
  add_json_option(command, json);
  command.set_action([&settings, &json] { run_convert(settings, json); });
}

const Registration convert_registration(55, add_convert_command);

}  // namespace
}  // namespace kiln::cli
