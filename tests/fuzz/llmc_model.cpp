// Seeds: tests/fixtures/formats/llmc/model*.bin
#include "formats/llmc.hpp"
#include "fuzz/fuzz.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    for (const auto& entry : parse_llmc_model(file).tensors) test::require(!entry.second.to_floats().empty());
  });
}
