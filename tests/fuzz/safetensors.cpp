// Seeds: tests/fixtures/formats/sharded_fp16/*.safetensors tests/fixtures/formats/bare_bf16/*.safetensors
#include "formats/safetensors.hpp"

#include "fuzz/fuzz.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    for (const auto& entry : parse_safetensors(file)) {
      const StoredTensor& tensor = entry.second;
      const size_t count = tensor.to_floats().size();
      test::require(tensor.shape.size() != 2 || tensor.to_floats(true).size() == count);
    }
  });
}
