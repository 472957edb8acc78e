// End-to-end tests of `kiln tokenize` and of training on its output.
#include <random>

#include "data/shard.hpp"
#include "support/cli_fixture.hpp"
#include "tokenizer/vocabulary.hpp"

namespace kiln::test {
namespace {

struct TokenizeFixture : CliFixture {
  TokenizeFixture() {
    fs::copy(get_fixtures_directory() / "text/tokenizer.json", get_path());
    write_contents("small.json", R"({"vocab_size": 400, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2})");
  }

  [[nodiscard]] CommandResult run_tokenize(const std::string& options) const {
    return run_shell("kiln tokenize --tokenizer tokenizer.json " + options);
  }

  [[nodiscard]] std::string run_expecting_rejection(const std::string& command) const {
    const CommandResult result = run_shell(command);
    CHECK(result.exit_code == 2);
    CHECK(std::ranges::count(result.err, '\n') == 1);
    return result.err;
  }

  [[nodiscard]] double get_first_step_loss(const std::string& data) const {
    const CommandResult result = run_shell(
        "kiln train --device cpu --model small.json --tokenizer tokenizer.json --steps 1 --out run --overwrite "
        "--data " +
        data);
    REQUIRE_MESSAGE(result.exit_code == 0, result.err);
    return read_metrics_lines("run").front()["loss"];
  }
};

}  // namespace

TEST_CASE("tokenize writes llm.c shards that are independent of thread count and round-trip arbitrary bytes") {
  std::mt19937 rng(1);
  const TokenizeFixture fixture;
  std::string text = "<|endoftext|>\r\n";
  while (text.size() < 600'000) text += static_cast<char>(rng());
  fixture.write_contents("any é.txt", text);
  const Json result = fixture.run_json("OMP_NUM_THREADS=3 kiln tokenize any*.txt --tokenizer . --out new/a.bin");
  const std::vector<i32> tokens = load_tokenizer(fixture.get_path())->encode(text);
  CHECK(result["tokens"] == tokens.size());
  CHECK(result["bytes"] == text.size());

  std::string shard = fixture.read_contents("new/a.bin");
  REQUIRE(fixture
              .run_shell(
                  "cat any* | OMP_NUM_THREADS=1 kiln tokenize /dev/stdin --data-format text --tokenizer . --out b.bin")
              .exit_code == 0);
  CHECK((fixture.read_contents("b.bin") == shard));
  CHECK((fixture.run_tokenize("--decode b.bin").out == text));
  CHECK((shard.replace(512, 512, 512, '\0') == make_shard(tokens)));
}

TEST_CASE("tokenize replaces only shards that it wrote and only after the new ones are complete") {
  const TokenizeFixture fixture;
  const std::string command = "kiln tokenize --tokenizer bytes --out out/a.bin ";
  CHECK(fixture.run_json(command + "text.txt --shard-tokens 400")["shards"] ==
        Json{"out/a_000000.bin", "out/a_000001.bin", "out/a_000002.bin"});
  fixture.write_contents("bad.jsonl", "{\"text\": \"x\"}\noops\n");
  CHECK_CONTAINS(fixture.run_expecting_rejection(command + "text.txt bad.jsonl"), "bad.jsonl: line 2");
  CHECK(fixture.run_shell("kiln tokenize --tokenizer bytes --decode out").out == fixture.read_contents("text.txt"));
  CHECK(fixture.run_shell(command + "text.txt >/dev/null && ls -A out").out == "a.bin\n");

  fixture.write_contents("out/b.txt", "clay");
  CHECK(fixture.run_json(command + "out")["tokens"] == 4);

  fixture.write_contents("out/a.bin", "mine");
  CHECK_CONTAINS(fixture.run_expecting_rejection(command + "text.txt"), "--overwrite");
  CHECK(fixture.read_contents("out/a.bin") == "mine");
  CHECK(fixture.run_shell(command + "text.txt --overwrite").exit_code == 0);
}

TEST_CASE("tokenize reports missing or invalid options") {
  const TokenizeFixture fixture;
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize --tokenizer bytes --out a.bin"), "requires input");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --out a.bin"), "requires --tokenizer");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --tokenizer bytes"), "requires --out");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --tokenizer bytes --out ."),
                 "not a regular file");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --tokenizer absent --out a.bin"),
                 "the tokenizer absent does not exist");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --vocab-size 260 --out ."),
                 "already contains a tokenizer");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize text.txt --vocab-size 999 --out new"),
                 "supports a vocabulary of only 2");
}

TEST_CASE("an unreadable data path is reported as invalid input") {
  const TokenizeFixture fixture;
  fs::create_symlink("loop", fixture.get_path() / "loop");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln train --device cpu --data loop"), "cannot read loop: ");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize . --tokenizer bytes --out a.bin"),
                 "cannot read ./loop: ");
}

TEST_CASE("a trained tokenizer is usable and its shards are rejected with any other tokenizer") {
  const TokenizeFixture fixture;
  REQUIRE(fixture.run_shell("kiln tokenize text.txt --vocab-size 267 --out trained").exit_code == 0);
  // Each of the ten merges saves a token in each of the 40 sentences.
  CHECK(fixture.run_json("kiln tokenize text.txt --tokenizer trained --out trained.bin")["tokens"] == 840 - 10 * 40);
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln tokenize --decode trained.bin --tokenizer tokenizer.json"),
                 "trained.bin was tokenized with trained, but the current tokenizer is tokenizer.json");
  CHECK_CONTAINS(fixture.run_expecting_rejection("kiln train --device cpu --data text.txt --tokenizer trained"),
                 "vocab_size is 256; the tokenizer trained requires a --model with vocab_size >= 267");
}

TEST_CASE("a vocabulary size of 70000 produces 32-bit token ids") {
  const TokenizeFixture fixture;
  Vocabulary vocabulary = Vocabulary::make_byte_vocabulary();
  while (vocabulary.tokens.size() < 69'999) vocabulary.tokens.push_back(fmt::format("<{}>", vocabulary.tokens.size()));
  vocabulary.eos_id = 256;
  vocabulary.special_tokens[256] = "<256>";
  vocabulary.tokens.emplace_back("ab");
  vocabulary.merges.push_back({'a', 'b', 69'999});
  write_vocabulary(vocabulary, fixture.get_path());
  fixture.write_contents("a.txt", "abc");
  REQUIRE(fixture.run_tokenize("a.txt a.txt --out a.bin").exit_code == 0);
  CHECK(fixture.read_contents("a.bin").replace(512, 512, 512, '\0') == make_shard({69'999, 'c', 256, 69'999, 'c'}, 32));
}

TEST_CASE("tokenized text is cached until the text changes or the cache entry is corrupted") {
  const TokenizeFixture fixture;
  const auto list_cache_files = [&] {
    return fixture.run_shell("find .cache -name '*.bin' -printf '%i %T@ %p\\n'").out;
  };
  const auto decode_text = [&] { return fixture.run_tokenize("--decode a.txt").out; };
  fixture.write_contents("a.txt", "one");
  CHECK(decode_text() == "one");
  const std::string initial_listing = list_cache_files();
  CHECK(decode_text() == "one");
  CHECK(list_cache_files() == initial_listing);

  fixture.run_shell("touch -r a.txt stamp && printf two >a.txt && touch -r stamp a.txt");
  CHECK(decode_text() == "two");
  CHECK(split_string(list_cache_files(), '\n').size() == 1);
  fixture.run_shell("find .cache -name '*.bin' -exec truncate -s 1025 {} +");
  CHECK(decode_text() == "two");

  const auto uncached = fixture.run_shell("KILN_CACHE_DIR=a.txt kiln tokenize --tokenizer . --decode a.txt");
  CHECK(uncached.out == "two");
  CHECK_CONTAINS(uncached.err, "tokens will not be cached");
}

TEST_CASE("prompt-only data is rejected for training and logged for validation") {
  const TokenizeFixture fixture;
  fixture.write_contents("a.jsonl", Json{{"prompt", fixture.read_contents("text.txt")}, {"completion", ""}}.dump());
  const std::string train = "kiln train --device cpu --model small.json --tokenizer bytes --steps 1 --data ";
  CHECK_CONTAINS(fixture.run_expecting_rejection(train + "a.jsonl"), "the training data has only prompt tokens");
  const auto result = fixture.run_shell(train + "text.txt --val a.jsonl");
  CHECK(result.exit_code == 0);
  CHECK_CONTAINS(result.err, "validation is disabled");
}

TEST_CASE("training reads identical tokens from text and JSON Lines and shards and compressed files") {
  const TokenizeFixture fixture;
  fixture.write_contents("text.jsonl", Json{{"text", fixture.read_contents("text.txt")}}.dump());
  REQUIRE(fixture.run_tokenize("text.txt --out one.bin").exit_code == 0);
  REQUIRE(fixture.run_tokenize("text.txt --out many/a.bin --shard-tokens 50").exit_code == 0);
  REQUIRE(fixture.run_shell("gzip -k text.txt one.bin && tail -c +1025 one.bin >bare.bin").exit_code == 0);
  const double loss = fixture.get_first_step_loss("text.txt");
  for (const char* data : {"text.jsonl", "text.txt.gz", "one.bin", "one.bin.gz", "bare.bin", "many", "'many/*.bin'"}) {
    CHECK_MESSAGE(fixture.get_first_step_loss(data) == loss, data);
  }
}

}  // namespace kiln::test
