#include <fstream>
#include <numeric>
#include <random>
#include <set>

#include "data/batches.hpp"
#include "formats/safetensors.hpp"
#include "ops/layers/loss.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

std::vector<i32> make_sequential_tokens(i64 token_count) {
  std::vector<i32> tokens(token_count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

TokenDataset open_dataset(const fs::path& path, i64 vocab_size = 65536) {
  return TokenDataset::load({path}, make_byte_tokenizer().get(), vocab_size);
}

std::vector<i32> read_all_tokens(const TokenDataset& dataset) {
  std::vector<i32> tokens(dataset.size());
  dataset.read_tokens(0, tokens);
  return tokens;
}

}  // namespace

TEST_CASE("text files are read verbatim with an EOS token between documents") {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("texts/a é.txt", "a\r\n\xff");
  temp_dir.write_contents("texts/b.txt", "");
  temp_dir.write_contents("texts/c/d.txt", "z");
  temp_dir.write_contents("texts/.hidden", "no");
  CHECK(read_all_tokens(open_dataset(temp_dir.get_path() / "texts")) == std::vector<i32>{'a', '\r', '\n', 255, 0, 'z'});
  CHECK(open_dataset(temp_dir.get_path() / "texts/*.txt").size() == 4);
}

TEST_CASE("a dataset concatenates 16-bit and 32-bit shards") {
  const TemporaryDirectory temp_dir;
  temp_dir.write_contents("shards/1.bin", make_shard({1, 65535}));
  temp_dir.write_contents("shards/2.bin", make_shard({}));
  temp_dir.write_contents("shards/3.bin", make_shard({69999, 3}, 32));
  CHECK(read_all_tokens(open_dataset(temp_dir.get_path() / "shards", 70000)) == std::vector<i32>{1, 65535, 69999, 3});
}

TEST_CASE("invalid data is rejected with the file name and the cause") {
  const TemporaryDirectory temp_dir;
  const auto get_open_error = [&](const char* name, const std::string& bytes) {
    return expect_invalid_input([&] { open_dataset(temp_dir.write_contents(name, bytes), 100); });
  };
  CHECK_CONTAINS(get_open_error("ids.bin", make_shard({5, 6, 100})), "ids.bin: the token at position 2 is 100");
  CHECK_CONTAINS(get_open_error("ids.bin", make_shard({-1}, 32)), "is 4294967295");
  CHECK_CONTAINS(get_open_error("cut.bin", make_shard({5, 6, 7}).substr(0, 1027)), "the header declares 3 tokens");
  CHECK_CONTAINS(get_open_error("cut.bin", make_shard({}).substr(0, 10)), "truncated within its 1024-byte header");
  CHECK_CONTAINS(get_open_error("photo.png", std::string("\x89PNG\0\0", 6)), "neither UTF-8 text nor");
  CHECK_CONTAINS(get_open_error("wide.txt", std::string("\xff\xfe"
                                                        "a\0",
                                                        4)),
                 "UTF-16");
  CHECK_CONTAINS(expect_invalid_input([&] { open_dataset(temp_dir.get_path() / "absent.txt"); }),
                 "absent.txt matches no file");
}

TEST_CASE("a sequence length of 16 requires at least 17 tokens") {
  const TemporaryDirectory temp_dir;
  const auto make_sampler = [&](i64 token_count) {
    return ShuffledSequenceSampler(
        open_dataset(temp_dir.write_contents("x.bin", make_shard(make_sequential_tokens(token_count)))), 16, 1);
  };
  CHECK_CONTAINS(expect_invalid_input([&] { make_sampler(0); }),
                 "has 0 tokens, but sequence length 16 requires at least 17");
  CHECK_CONTAINS(expect_invalid_input([&] { make_sampler(16); }), "has 16 tokens");
  CHECK(make_sampler(17).get_batch(5, 1).inputs == make_sequential_tokens(16));
}

TEST_CASE("each epoch is a new shuffle of disjoint sequences that cover nearly all tokens") {
  std::mt19937 rng(1);
  const TemporaryDirectory temp_dir;
  for (int trial = 0; trial < 50; ++trial) {
    const i64 seq_len = 1 + static_cast<i64>(rng() % 20);
    const i64 token_count = 20 * seq_len + static_cast<i64>(rng() % 500);
    const ShuffledSequenceSampler sampler(
        open_dataset(
            temp_dir.write_contents(fmt::format("{}.bin", trial), make_shard(make_sequential_tokens(token_count)))),
        seq_len, trial);
    i64 sequence_count = 0;
    while (sampler.get_epoch(sequence_count) == 0) ++sequence_count;
    const Batch epoch = sampler.get_batch(0, sequence_count);
    for (size_t i = 0; i < epoch.inputs.size(); ++i) REQUIRE(epoch.targets[i] == epoch.inputs[i] + 1);
    CHECK(std::ssize(std::set(epoch.inputs.begin(), epoch.inputs.end())) == sequence_count * seq_len);
    CHECK(sequence_count * seq_len > token_count - 2 * seq_len);
    CHECK_FALSE(std::is_sorted(epoch.inputs.begin(), epoch.inputs.end()));
    CHECK(sampler.get_batch(sequence_count, sequence_count).inputs != epoch.inputs);
    CHECK(sampler.get_batch(3, 1).inputs.front() == epoch.inputs[3 * seq_len]);
  }
}

TEST_CASE("validation includes each token except the first in the loss exactly once") {
  const TemporaryDirectory temp_dir;
  const Batch batch = make_sequential_batch(
      open_dataset(temp_dir.write_contents("x.bin", make_shard(make_sequential_tokens(41)))), 16, 0, 10);
  CHECK(batch.get_batch_size() == 3);
  CHECK(batch.count_loss_tokens() == 40);
  CHECK(batch.targets[39] == 40);
  CHECK(batch.targets[40] == kIgnoreIndex);
}

TEST_CASE("the end of a shard over 2 GiB is readable and resident memory does not grow with shard size") {
  const TemporaryDirectory temp_dir;
  constexpr i32 kTokenCount = 1'200'000'000;
  const fs::path path =
      temp_dir.write_contents("big.bin", make_shard({}).replace(8, 4, to_byte_view(std::span(&kTokenCount, 1))));
  fs::resize_file(path, 1024 + 2 * (i64{kTokenCount} - 2));
  std::ofstream(path, std::ios::app) << make_shard({7, 9}).substr(1024);

  const auto get_resident_bytes = [] {
    i64 page_count = 0;
    std::ifstream("/proc/self/statm") >> page_count >> page_count;
    return page_count * 4096;
  };
  const i64 initial_resident_bytes = get_resident_bytes();
  const TokenDataset dataset = open_dataset(path, 10);
  CHECK(read_all_tokens(dataset.slice(kTokenCount - 3, 3)) == std::vector<i32>{0, 7, 9});
  CHECK(get_resident_bytes() - initial_resident_bytes < 32 << 20);
}

TEST_CASE("a corrupted safetensors file is rejected or parsed without out-of-bounds reads") {
  const TemporaryDirectory temp_dir;
  const std::vector<float> a(6, 1);
  const std::vector<float> b{2};
  write_safetensors(temp_dir.get_path() / "x", {{"a",
                                                 {2, 3},
                                                 [&] {
                                                   return make_float_tensor_view(a, {2, 3});
                                                 }},
                                                {"b", {1}, [&] { return make_float_tensor_view(b, {1}); }}});
  const std::string file_contents = temp_dir.read_contents("x");
  CHECK(parse_safetensors(file_contents).at("b").to_floats() == std::vector<float>{2});
  for (size_t size = 0; size < file_contents.size(); ++size)
    expect_invalid_input([&] { parse_safetensors(file_contents.substr(0, size)); });
  CHECK_CONTAINS(expect_invalid_input([&] { parse_safetensors(file_contents + "x"); }), "gap");

  std::mt19937 rng(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string corrupted = file_contents;
    corrupted[rng() % file_contents.size()] = static_cast<char>(rng() % 128);
    try {
      size_t total_bytes = 0;
      for (const auto& entry : parse_safetensors(corrupted)) total_bytes += entry.second.bytes.size();
      REQUIRE(total_bytes == 28);
    } catch (const Error& error) {
      REQUIRE(error.get_status() == Error::invalid_input);
    }
  }
}

}  // namespace kiln::test
