// tools/fixtures/make_text_fixtures.py generated the test tokenizer and the expected ids, using Hugging Face
// `tokenizers`.
#include <random>

#include "base/json.hpp"
#include "base/text.hpp"
#include "data/text/bpe_trainer.hpp"
#include "support/reference_bpe.hpp"
#include "support/test_utils.hpp"
#include "tokenizer/bpe.hpp"

namespace kiln::test {
namespace {

fs::path get_text_fixture_path(const char* name) { return get_fixtures_directory() / "text" / name; }
auto open_fixture_tokenizer() { return load_tokenizer(get_text_fixture_path("tokenizer.json")); }

std::string make_random_text(std::mt19937& rng, int fragment_count) {
  static const std::vector<std::string> fragments = {
      " ",  " ", "\n", "\r\n", "'", "'s", "'ll",    "r",    "e",        "the",  "a",    "ab", "1",
      "00", "-", "#",  "窯",   "и", "🔥",  "\u3000", "\xe7", "\xf0\x9f", "\x80", "\xff", "½",  std::string(1, '\0')};
  std::string text;
  for (int i = 0; i < fragment_count; ++i) text += fragments[rng() % fragments.size()];
  return text;
}

std::vector<std::string> pretokenize_text(std::string_view text) {
  std::vector<std::string> pretokens;
  for (size_t start = 0; start < text.size(); start += pretokens.back().size()) {
    pretokens.emplace_back(text.substr(start, find_pretoken_end(text, start) - start));
  }
  return pretokens;
}

/// Generates merges over "a" and "b", shuffled half of the time, so a merge can create a pair of lower rank than its
/// own.
Vocabulary make_random_vocabulary(std::mt19937& rng) {
  Vocabulary vocabulary = Vocabulary::make_byte_vocabulary();
  vocabulary.eos_id = 0;
  std::vector<i32> mergeable_ids = {'a', 'b'};
  while (mergeable_ids.size() < 30) {
    const i32 left = mergeable_ids[rng() % mergeable_ids.size()];
    const i32 right = mergeable_ids[rng() % std::min<size_t>(mergeable_ids.size(), 6)];
    const std::string bytes = vocabulary.tokens[left] + vocabulary.tokens[right];
    if (std::ranges::count(vocabulary.tokens, bytes) > 0) continue;
    vocabulary.merges.push_back({left, right, mergeable_ids.emplace_back(std::ssize(vocabulary.tokens))});
    vocabulary.tokens.push_back(bytes);
  }
  if (rng() % 2 == 0) std::ranges::shuffle(vocabulary.merges, rng);
  return vocabulary;
}

}  // namespace

TEST_CASE("every tokenizer format produces the same ids as Hugging Face tokenizers") {
  const TemporaryDirectory temp_dir;
  open_fixture_tokenizer()->save(temp_dir.get_path());
  for (const fs::path& path :
       {get_text_fixture_path("tokenizer.json"), get_text_fixture_path("pair"),
        get_text_fixture_path("pair/merges.txt"), get_text_fixture_path("llmc.bin"), temp_dir.get_path()}) {
    INFO(path.string());
    const auto tokenizer = load_tokenizer(path);
    CHECK(tokenizer->get_fingerprint() == open_fixture_tokenizer()->get_fingerprint());
    CHECK(tokenizer->decode(tokenizer->get_eos_id()) == kDefaultEosToken);
    for (const Json& sample : Json::parse(read_file(get_text_fixture_path("expected.json")))) {
      CHECK(Json(tokenizer->encode(sample["text"].get<std::string>())) == sample["ids"]);
    }
  }
}

TEST_CASE("pre-tokenization matches the GPT-2 pattern") {
  using Pretokens = std::vector<std::string>;
  CHECK(pretokenize_text("it's IT'S 'll''d") == Pretokens{"it", "'s", " IT", "'", "S", " '", "ll", "''", "d"});
  CHECK(pretokenize_text("a   b\r\n\tc  ") == Pretokens{"a", "  ", " b", "\r\n", "\t", "c", "  "});
  CHECK(pretokenize_text("abcdefghij@[`{é1٢½ 窯") == Pretokens{"abcdefghij", "@[`{", "é", "1٢½", " 窯"});
  CHECK(pretokenize_text("a\u00a0\u00a0b\u180e.") == Pretokens{"a", "\u00a0", "\u00a0", "b", "\u180e."});
  CHECK(pretokenize_text("a\U00031350") == Pretokens{"a\U00031350"});  // a letter since Unicode 15
  CHECK(pretokenize_text("x\xc1\x81.\xe7\xaay") == Pretokens{"x", "\xc1\x81.\xe7\xaa", "y"});
}

TEST_CASE("arbitrary bytes round-trip and match the reference BPE") {
  std::mt19937 rng(1);
  const auto tokenizer = open_fixture_tokenizer();
  const ReferenceBpe reference(read_vocabulary(get_text_fixture_path("tokenizer.json")));
  for (int trial = 0; trial < 500; ++trial) {
    std::string text = make_random_text(rng, trial % 100);
    for (int i = 0; i < trial % 40; ++i) text += static_cast<char>(rng());
    const std::vector<i32> tokens = tokenizer->encode(text);
    REQUIRE(tokens == reference.encode(text));
    REQUIRE(decode_tokens(*tokenizer, tokens) == text);
  }
}

TEST_CASE("words of any length match the reference BPE for random merge lists") {
  std::mt19937 rng(1);
  for (int trial = 0; trial < 30; ++trial) {
    const Vocabulary vocabulary = make_random_vocabulary(rng);
    const auto tokenizer = make_bpe_tokenizer("random", vocabulary);
    for (const size_t length : {2, 15, 16, 17, 100, 1025, 2100}) {
      std::string word;
      while (word.size() < length) word.append(1 + rng() % (1 + trial * trial), "ab"[rng() % 2]);
      word.resize(length);
      REQUIRE(tokenizer->encode(word) == ReferenceBpe(vocabulary).encode(word));
    }
  }
}

TEST_CASE("splitting text at a split point preserves the token ids for any suffix") {
  std::mt19937 rng(1);
  const auto tokenizer = open_fixture_tokenizer();
  for (int trial = 0; trial < 5000; ++trial) {
    const std::string text = make_random_text(rng, 12);
    const size_t split_offset = tokenizer->find_last_split_point(text.substr(0, rng() % text.size()));
    REQUIRE(encode_split(*tokenizer, text, split_offset) == tokenizer->encode(text));
  }
  for (const std::string unit : {"a", "ab", " ", "-", "' ", "'\n", "窯", "\xff"}) {
    INFO(unit);
    std::string text;
    while (text.size() < 200'000) text += unit;
    const size_t split_offset = tokenizer->find_last_split_point(text);
    CHECK(split_offset > 100'000);
    CHECK(encode_split(*tokenizer, text + "s", split_offset) == tokenizer->encode(text + "s"));
  }
}

TEST_CASE("a literal <|endoftext|> in text is not encoded as the EOS token") {
  const auto tokenizer = open_fixture_tokenizer();
  const std::vector<i32> tokens = tokenizer->encode(kDefaultEosToken);
  CHECK(std::ranges::count(tokens, tokenizer->get_eos_id()) == 0);
  CHECK(decode_tokens(*tokenizer, tokens) == kDefaultEosToken);
}

TEST_CASE("merges.txt may have a BOM and any line endings and blank lines but must not be truncated") {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("vocab.json", "\xef\xbb\xbf" + read_file(get_text_fixture_path("pair/vocab.json")));
  for (const char* line_end : {"\r\n\r\n", "\r"}) {
    std::string merges = "\xef\xbb\xbf";
    for (const std::string& line : split_string(read_file(get_text_fixture_path("pair/merges.txt")), '\n'))
      merges += line + line_end;
    temp_dir.write_contents("merges.txt", merges);
    CHECK(load_tokenizer(temp_dir.get_path())->get_fingerprint() == open_fixture_tokenizer()->get_fingerprint());
  }
  temp_dir.write_contents("merges.txt", "");
  CHECK_CONTAINS(expect_invalid_input([&] { load_tokenizer(temp_dir.get_path()); }),
                 "400 tokens, but merges.txt has only 0 merges");
  temp_dir.write_contents("merges.txt", "#version: 0.2\n# #\nq z\n");
  CHECK_CONTAINS(expect_invalid_input([&] { load_tokenizer(temp_dir.get_path()); }),
                 "line 3 of merges.txt: the token \"qz\" is not in");
}

TEST_CASE("an unsupported tokenizer.json setting is rejected by name") {
  const Json valid_json = read_json_object(get_text_fixture_path("tokenizer.json"));
  const auto get_error_with_value = [&](const char* pointer, const Json& value) {
    Json modified_json = valid_json;
    modified_json[Json::json_pointer(pointer)] = value;
    return expect_invalid_input([&] { parse_tokenizer_json(modified_json.dump()); });
  };
  CHECK_CONTAINS(get_error_with_value("/model/type", "Unigram"), "model.type is \"Unigram\"");
  CHECK_CONTAINS(get_error_with_value("/normalizer", {{"type", "NFC"}}), "normalizer is");
  CHECK_CONTAINS(get_error_with_value("/pre_tokenizer/type", "Sequence"), "only ByteLevel");
  CHECK_CONTAINS(get_error_with_value("/pre_tokenizer/add_prefix_space", true), "add_prefix_space is true");
  CHECK_CONTAINS(get_error_with_value("/pre_tokenizer/use_regex", false), "use_regex is false");
  CHECK_CONTAINS(get_error_with_value("/model/ignore_merges", true), "ignore_merges is true");
  CHECK_CONTAINS(get_error_with_value("/model/byte_fallback", true), "byte_fallback is true");
  CHECK_CONTAINS(get_error_with_value("/model/dropout", 0.1), "dropout is 0.1");
  CHECK_CONTAINS(get_error_with_value("/model/end_of_word_suffix", "</w>"), "end_of_word_suffix is");
  CHECK_CONTAINS(get_error_with_value("/added_tokens/1", {{"id", 400}, {"content", "<b>"}}), "\"<b>\" is not special");
  CHECK_CONTAINS(get_error_with_value("/model/vocab/a", 1), "two tokens have the id 1");
  CHECK_CONTAINS(get_error_with_value("/model/vocab/a", 2'000'000'000), "expected a non-empty token with an id below");
  CHECK_CONTAINS(get_error_with_value("/model/merges/0", "a"), "not two space-separated tokens");
}

TEST_CASE("an llm.c tokenizer file is rejected if it is truncated or has a wrong token count") {
  const std::string file_contents = read_file(get_text_fixture_path("llmc.bin"));
  const auto get_error_with_count = [&](u32 count) {
    return expect_invalid_input(
        [&] { parse_llmc_tokenizer(std::string(file_contents).replace(8, 4, to_byte_view(std::span(&count, 1)))); });
  };
  CHECK_CONTAINS(get_error_with_count(2'000'000), "the header declares 2000000 tokens");
  CHECK_CONTAINS(get_error_with_count(4'000'000'000), "exceeds the limit of");
  CHECK_CONTAINS(get_error_with_count(399), "trailing bytes after the last token");
  for (size_t size = 0; size < file_contents.size(); size += 7)
    expect_invalid_input([&] { parse_llmc_tokenizer(file_contents.substr(0, size)); });
}

TEST_CASE("BPE training merges the most frequent pair at each iteration" * use_all_cores()) {
  std::mt19937 rng(1);
  const TemporaryDirectory temp_dir;
  const std::string text = make_random_text(rng, 1500);
  const Vocabulary trained =
      train_bpe_vocabulary({temp_dir.write_contents("x", text)}, {.format = DataFormat::text}, 340);
  REQUIRE(trained.tokens.size() == 340);
  CHECK(trained.eos_id == 339);

  Vocabulary partial_vocabulary = trained;
  partial_vocabulary.merges.clear();
  for (const Merge& merge : trained.merges) {
    const ReferenceBpe reference(partial_vocabulary);
    std::map<std::pair<i32, i32>, int> counts;
    for (const std::string& pretoken : pretokenize_text(text)) {
      const std::vector<i32> tokens = reference.encode(pretoken);
      for (size_t i = 1; i < tokens.size(); ++i) ++counts[{tokens[i - 1], tokens[i]}];
    }
    const auto top_pair = std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
    REQUIRE(top_pair->first == std::pair(merge.left, merge.right));
    partial_vocabulary.merges.push_back(merge);
  }
  write_vocabulary(trained, temp_dir.get_path());
  CHECK(read_vocabulary(temp_dir.get_path()) == trained);
}

}  // namespace kiln::test
