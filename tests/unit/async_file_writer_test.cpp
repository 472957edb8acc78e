// Writing files that span several blocks and tensors that span several chunks.
#include "base/os/async_file_writer.hpp"

#include <random>

#include "formats/safetensors.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {

TEST_CASE("AsyncFileWriter writes the appended bytes for any chunk size and file size") {
  const TemporaryDirectory temp_dir;
  constexpr size_t kBlockBytes = AsyncFileWriter::kBlockBytes;
  std::mt19937 rng(1);
  std::vector<u32> words(3 * kBlockBytes / sizeof(u32));
  std::ranges::generate(words, std::ref(rng));
  for (const size_t file_bytes : {size_t{0}, size_t{5}, size_t{8192}, kBlockBytes, 2 * kBlockBytes + 4096 + 77}) {
    const std::string_view expected = to_byte_view(std::span(words)).substr(0, file_bytes);
    AsyncFileWriter file(temp_dir.get_path() / "x");
    for (size_t offset = 0, chunk_bytes = 0; offset < file_bytes; offset += chunk_bytes) {
      chunk_bytes = rng() % (2 * kBlockBytes);
      file.append(expected.substr(offset, chunk_bytes));
    }
    CHECK(file.finalize() == compute_hash(expected));
    CHECK((temp_dir.read_contents("x") == expected));
  }
}

TEST_CASE("a multi-chunk matrix round-trips through safetensors in both layouts and both dtypes" * use_all_cores()) {
  const TemporaryDirectory temp_dir;
  constexpr i64 kRowCount = 1001;
  constexpr i64 kColumnCount = 2203;
  std::vector<float> values(kRowCount * kColumnCount);
  std::ranges::generate(values, [rng = std::mt19937(2)]() mutable { return static_cast<float>(rng()); });
  const auto get_tensor = [&] { return make_float_tensor_view(values, {kRowCount, kColumnCount}); };
  for (const DType dtype : {DType::f32, DType::bf16}) {
    write_safetensors(
        temp_dir.get_path() / "x",
        {{"a", {kRowCount, kColumnCount}, get_tensor}, {"t", {kColumnCount, kRowCount}, get_tensor, true}}, dtype);
    std::vector<float> expected = values;
    for (float& value : expected) value = dtype == DType::f32 ? value : to_float(to_bf16(value));
    const SafetensorsFile file(temp_dir.get_path() / "x");
    CHECK((file.get_tensors().at("a").to_floats() == expected));
    CHECK((file.get_tensors().at("t").to_floats(true) == expected));
    CHECK(file.get_tensors().at("t").to_floats()[2000 * kRowCount + 7] == expected[7 * kColumnCount + 2000]);
  }
}

}  // namespace kiln::test
