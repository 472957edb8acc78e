// Seeds: tests/fixtures/formats/sharded_fp16/*.index.json
#include "formats/safetensors.hpp"
#include "fuzz/fuzz.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    for (const auto& entry : parse_shard_index(file)) {
      test::require((fs::path("/model") / entry.second.c_str()).lexically_normal().parent_path() == "/model");
    }
  });
}
