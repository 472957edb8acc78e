#include "data/text/documents.hpp"

#include <random>

#include "base/json.hpp"
#include "data/batches.hpp"
#include "ops/layers/loss.hpp"
#include "support/reference_bpe.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

using Tokens = std::vector<i32>;

std::string read_text_fixture(const char* name) { return read_file(get_fixtures_directory() / "text" / name); }

/// Tokenizes `bytes` as file `name` and decodes the result, with "|" for the EOS token and each prompt in brackets.
std::string parse_documents(const fs::path& name, std::string_view bytes, const DataSettings& settings = {}) {
  const TemporaryDirectory temp_dir;
  std::string text;
  tokenize_files({temp_dir.write_contents(name, bytes)}, settings, *make_byte_tokenizer(),
                 [&](auto tokens, bool is_in_loss) {
                   const std::string segment = decode_tokens(*make_byte_tokenizer(), tokens);
                   text += is_in_loss ? segment : '[' + segment + ']';
                 });
  std::ranges::replace(text, '\0', '|');
  return text;
}

std::string get_document_error(const fs::path& name, std::string_view bytes, const DataSettings& settings = {}) {
  return expect_invalid_input([&] { parse_documents(name, bytes, settings); });
}

Tokens read_all_targets(const TokenDataset& dataset) {
  Tokens targets(dataset.size());
  dataset.read_targets(0, targets);
  return targets;
}

}  // namespace

TEST_CASE("JSON Lines parsing is independent of compression and BOM and line endings") {
  const std::string expected = "clay é\n|[2+2=]4";
  for (const char* name : {"records.jsonl", "records.jsonl.gz", "records.jsonl.zst"}) {
    CHECK(parse_documents(name, read_text_fixture(name)) == expected);
    CHECK(parse_documents(name, read_text_fixture(name) + read_text_fixture(name)) == fmt::format("{0}|{0}", expected));
  }
  const std::string bom_crlf_contents =
      "\xef\xbb\xbf{\"text\": \"clay é\\n\"}\r\n\r\n \t\n{\"text\": \"\"}\r\n"
      R"({"completion": "4", "prompt": "2+2="})";
  CHECK(parse_documents("Données 1.JSONL", bom_crlf_contents) == expected);
  CHECK(parse_documents("records", bom_crlf_contents, {.format = DataFormat::json_lines}) == expected);
  CHECK(parse_documents("a.jsonl", "{}\n", {.format = DataFormat::text}) == "{}\n");
}

TEST_CASE("JSON Lines field names are configurable") {
  const std::string line = R"({"q": "a", "r": "b", "prompt": "c", "completion": "d", "text": "e"})";
  CHECK(parse_documents("a.jsonl", line) == "[c]d");
  CHECK(parse_documents("a.jsonl", line, {.text_field = "text"}) == "e");
  CHECK(parse_documents("a.jsonl", line, {.prompt_field = "q", .completion_field = "r"}) == "[a]b");
}

TEST_CASE("an invalid JSON Lines record is reported with its file name and line number" * use_all_cores()) {
  std::string valid_lines;
  for (int line = 0; line < 30'000; ++line) valid_lines += "{\"text\": \"clay\"}\r\n\n";  // more than one chunk
  CHECK_CONTAINS(get_document_error("a.jsonl", valid_lines + "{\"text\": \"cl"),
                 "a.jsonl: line 60001: invalid JSON at column 13");
  CHECK_CONTAINS(get_document_error("a.jsonl", "\n{\"body\": \"x\"}"),
                 "line 2: missing key \"text\"; the record has the keys [\"body\"]");
  CHECK_CONTAINS(get_document_error("a.jsonl", R"({"text": ["x"]})"), "\"text\" is not a string");
  CHECK_CONTAINS(get_document_error("a.jsonl", R"({"text": "x", "text": "y"})"), "duplicate key \"text\"");
  CHECK_CONTAINS(get_document_error("a.jsonl", R"({"text": "x"} {"text": "y"})"), "invalid JSON");
  CHECK_CONTAINS(get_document_error("a.jsonl", std::string("{\"text\": \"x\"}\0y", 15)), "NUL byte at column");
  CHECK_CONTAINS(get_document_error("a.json", R"([{"text": "x"}])"), "got an array (convert it with `jq");
  CHECK_CONTAINS(get_document_error("a.json", R"("x")"), "one object per line");
  CHECK_CONTAINS(get_document_error("a.jsonl", std::string(33 << 20, ' ')), "line 1 exceeds the limit of 32.00 MiB");
}

TEST_CASE("truncated or corrupted compressed data is rejected") {
  for (const char* name : {"records.jsonl.gz", "records.jsonl.zst"}) {
    std::string bytes = read_text_fixture(name);
    for (size_t size = 4; size < bytes.size(); ++size)
      CHECK_CONTAINS(get_document_error(name, bytes.substr(0, size)), "the compressed data is truncated");
    bytes.back() ^= 1;
    CHECK_CONTAINS(get_document_error(name, bytes), "corrupt ");
  }
}

TEST_CASE("plain text is read verbatim except for its BOM and binary files are rejected") {
  CHECK(parse_documents("a.txt", "\xef\xbb\xbf x\r\n\n\xff") == " x\r\n\n\xff");
  const std::string text_with_nul("one zero: \0", 11);
  CHECK(parse_documents("a.txt", text_with_nul) == "one zero: |");
  CHECK(parse_documents("a.bin", text_with_nul, {.format = DataFormat::text}) == "one zero: |");
  CHECK_CONTAINS(get_document_error("a.dat", text_with_nul), "neither UTF-8 text nor token ids");
  CHECK_CONTAINS(get_document_error("a.txt", std::string("w\0i\0d\0e\0", 8)), "neither UTF-8 text nor token ids");
  CHECK_CONTAINS(get_document_error("a", make_shard({1})), "is already tokenized");
}

TEST_CASE("chunked tokenization of a long text matches single-call tokenization" * use_all_cores()) {
  std::mt19937 rng(1);
  std::string text;
  while (text.size() < 9'000'000) {  // more than one batch of chunks
    const std::string_view unit = std::array{"it's ", "a", " ", "窯で", "' ", "-", "\r\n"}[rng() % 7];
    for (auto count = rng() % 100'000 == 0 ? 300'000 : rng() % 5; count > 0; --count) text += unit;
  }
  const TemporaryDirectory temp_dir;
  const auto tokenizer = load_tokenizer(get_fixtures_directory() / "text");
  const Tokens expected = tokenizer->encode(text);
  for (const fs::path& file :
       {temp_dir.write_contents("a.txt", text), temp_dir.write_contents("a.jsonl", Json{{"text", text}}.dump())}) {
    Tokens tokens;
    const auto append_tokens = [&](std::span<const i32> chunk, bool) {
      tokens.insert(tokens.end(), chunk.begin(), chunk.end());
    };
    CHECK(tokenize_files({file}, {}, *tokenizer, append_tokens).document_count == 1);
    CHECK((tokens == expected));
  }
}

TEST_CASE("prompt tokens are masked from the loss across shard boundaries") {
  CHECK(read_all_targets(TokenDataset::load({get_fixtures_directory() / "text/prompt.bin"}, nullptr, 8)) ==
        Tokens{kIgnoreIndex, kIgnoreIndex, 7});

  const TemporaryDirectory temp_dir;
  ShardWriter writer(temp_dir.get_path() / "a.bin", *make_byte_tokenizer(), "bytes", 3);
  writer.write(Tokens{1, 2}, true);
  writer.write(Tokens{3, 4}, false);
  writer.write(Tokens{5, 6, 7}, true);
  CHECK(list_files_recursively(temp_dir.get_path()).empty());
  CHECK(writer.finish().size() == 3);
  const TokenDataset dataset = TokenDataset::load({temp_dir.get_path()}, nullptr, 8);
  const Batch batch = make_sequential_batch(dataset, 6, 0, 1);
  CHECK(batch.inputs == Tokens{1, 2, 3, 4, 5, 6});
  CHECK(batch.targets == Tokens{2, kIgnoreIndex, kIgnoreIndex, 5, 6, 7});
  CHECK(dataset.count_loss_tokens() == 4);
}

TEST_CASE("headerless token files are read as 16-bit or 32-bit ids") {
  const TemporaryDirectory temp_dir;
  const auto read_headerless = [&](const Tokens& ids, int bits_per_token, DataFormat format) {
    const fs::path path = temp_dir.write_contents("ids.bin", make_shard(ids, bits_per_token).substr(1024));
    return read_all_targets(TokenDataset::load({path}, nullptr, 70'000, {.format = format}));
  };
  for (const int bits_per_token : {16, 32}) {
    for (const Tokens& ids : {Tokens{50256, 198, 11, 5}, Tokens{18, 47, 56}}) {
      CHECK(read_headerless(ids, bits_per_token, DataFormat::automatic) == ids);
    }
  }
  CHECK(read_headerless({1, 0, 2, 0}, 16, DataFormat::ids16) == Tokens{1, 0, 2, 0});
  CHECK_CONTAINS(expect_invalid_input([&] {
                   read_headerless({1, 2, 3}, 16, DataFormat::ids32);
                 }),
                 "not a multiple of the 32-bit token id size");
  CHECK_CONTAINS(expect_invalid_input([] { parse_shard("plain words"); }), "looks like text");
  CHECK_CONTAINS(expect_invalid_input([] { parse_shard(read_text_fixture("llmc.bin")); }), "not a token shard");
}

}  // namespace kiln::test
