// Seeds: tests/fixtures/formats/questions/*.jsonl
#include "fuzz/multiple_choice_invariants.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    test::require_valid_examples(parse_multiple_choice_jsonl(file, *make_byte_tokenizer()));
  });
}
