// Seeds: tests/fixtures/text/tokenizer.json tests/fixtures/text/llmc.bin tests/fixtures/text/pair/*
#include "fuzz/fuzz.hpp"
#include "fuzz/temporary_file.hpp"
#include "support/reference_bpe.hpp"
#include "tokenizer/bpe.hpp"

using namespace kiln;

namespace {

/// Parses the input as the tokenizer file that it most resembles, with valid copies of the other files next to it.
Vocabulary parse_fuzzed_vocabulary(std::string_view file) {
  const auto contains = [&](const char* word) { return file.find(word) != std::string_view::npos; };
  if (file.size() > 3 && file[3] == 1) return parse_llmc_tokenizer(file);
  if (contains("model")) return parse_tokenizer_json(file);
  for (const char* name : {"vocab.json", "merges.txt", "tokenizer_config.json"}) {
    test::write_temporary_file(name, read_file(fs::path("tests/fixtures/text/pair") / name));
  }
  test::write_temporary_file("added_tokens.json", "{}");
  const char* const name = !contains("\":")        ? "merges.txt"
                           : contains("eos_token") ? "tokenizer_config.json"
                           : file.size() < 256     ? "added_tokens.json"
                                                   : "vocab.json";
  return read_vocabulary(test::write_temporary_file(name, file).parent_path());
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view file) {
    const Vocabulary vocabulary = parse_fuzzed_vocabulary(file);
    const auto tokenizer = make_bpe_tokenizer("fuzzed", vocabulary);
    std::string text;
    for (const Merge& merge : vocabulary.merges) text += vocabulary.tokens[merge.result];
    const std::vector<i32> tokens = tokenizer->encode(text);
    test::require(test::decode_tokens(*tokenizer, tokens) == text &&
                  tokens == test::ReferenceBpe(vocabulary).encode(text));
  });
}
