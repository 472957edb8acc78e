// Seeds: embed/presets/*.json tests/fixtures/transformers/*/config.json
#include "base/json.hpp"
#include "fuzz/fuzz.hpp"
#include "model/config.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    const ModelConfig config = parse_model_config(parse_json_object(file));
    test::require(config.hidden_size % config.num_heads == 0 && parse_model_config(to_config_json(config)) == config);
  });
}
