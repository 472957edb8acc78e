#include "data/data_options.hpp"

#include <map>

namespace kiln {

void add_data_options(OptionTable& options, DataSettings& settings) {
  static constexpr const char* kFormats = "auto, text, jsonl, or u16 or u32 for token IDs without a header";
  options.add_text("--data-format", "F", fmt::format("Input format: {} (default: auto)", kFormats),
                   [&settings](const std::string& name) {
                     const std::map<std::string, DataFormat> formats = {{"auto", DataFormat::automatic},
                                                                        {"text", DataFormat::text},
                                                                        {"jsonl", DataFormat::json_lines},
                                                                        {"u16", DataFormat::ids16},
                                                                        {"u32", DataFormat::ids32}};
                     if (!formats.contains(name)) throw_invalid_input("--data-format is {}; use {}", name, kFormats);
                     settings.format = formats.at(name);
                   });
  options.add_text("--text-field", "KEY", "JSON Lines field that contains the document text (default: text)",
                   settings.text_field);
  options.add_text("--prompt-field", "KEY", "JSON Lines field that contains the prompt, which is masked from the loss",
                   settings.prompt_field);
  options.add_text("--completion-field", "KEY", "JSON Lines field that contains the completion",
                   settings.completion_field);
}

}  // namespace kiln
