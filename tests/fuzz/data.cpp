// Seeds: tests/fixtures/text/records.* tests/fixtures/text/prompt.bin tests/fixtures/format_1/clay.txt
#include "data/prompts.hpp"
#include "data/shard.hpp"
#include "data/text/decompressing_reader.hpp"
#include "data/text/documents.hpp"
#include "fuzz/fuzz.hpp"
#include "fuzz/temporary_file.hpp"
#include "support/reference_bpe.hpp"

using namespace kiln;

namespace {

constexpr const char* kTokenizerPath = "tests/fixtures/text/tokenizer.json";

const Tokenizer& get_tokenizer() {
  static const auto instance = load_tokenizer(kTokenizerPath);
  return *instance;
}

void fuzz_text(std::string_view text) {
  static const test::ReferenceBpe reference(read_vocabulary(kTokenizerPath));
  const std::vector<i32> tokens = get_tokenizer().encode(text);
  test::require(test::decode_tokens(get_tokenizer(), tokens) == text &&
                (text.size() > 256 || tokens == reference.encode(text)));
  const size_t split_offset = get_tokenizer().find_last_split_point(text.substr(0, text.size() / 2));
  test::require(test::encode_split(get_tokenizer(), text, split_offset) == tokens);
}

void fuzz_shard(std::string_view file) {
  const Shard shard = parse_shard(file);
  std::vector<i32> tokens(shard.size());
  shard.read_tokens(0, tokens);
  test::require(shard.prompt_mask.empty() || std::ssize(shard.prompt_mask) == ceil_div(shard.size(), 8));
}

void fuzz_documents(const fs::path& path) {
  // Skip large contents: a few compressed bytes can expand to more text than fits in the fuzzer's timeout.
  if (std::string content; DecompressingReader(path).read_at_least(content, kDetectionPrefixBytes)) return;
  i64 token_count = 0;
  const TokenizationStats totals = tokenize_files(
      {path}, {}, get_tokenizer(), [&](std::span<const i32> chunk, bool) { token_count += std::ssize(chunk); });
  test::require(totals.token_count == token_count && token_count <= totals.byte_count);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const fs::path path = test::write_temporary_file("data.jsonl", {reinterpret_cast<const char*>(data), size});
  test::run_parser(data, size, fuzz_text);
  test::run_parser(data, size, fuzz_shard);
  test::run_parser(data, size, [&](std::string_view) { fuzz_documents(path); });
  test::run_parser(data, size,
                   [&](std::string_view file) { fuzz_documents(test::write_temporary_file("data.txt", file)); });
  return test::run_parser(data, size, [&](std::string_view) { test::require(!read_prompt_lines(path).empty()); });
}
