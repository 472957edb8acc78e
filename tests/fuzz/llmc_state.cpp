// Seeds: tests/fixtures/formats/llmc/state*.bin
#include "formats/llmc.hpp"
#include "fuzz/fuzz.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    constexpr LlmcConfig kSeedModel{
        .max_seq_len = 8, .vocab_size = 37, .num_layers = 2, .num_heads = 2, .hidden_size = 8};
    const LlmcDebugState state = parse_llmc_debug_state(file, kSeedModel);
    test::require(state.logits.to_floats().size() == state.targets.size() * kSeedModel.vocab_size);
    for (const auto& entry : state.gradients) test::require(!entry.second.to_floats().empty());
  });
}
