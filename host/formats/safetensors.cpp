#include "formats/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "base/error.hpp"
#include "base/json.hpp"

namespace kiln {
namespace {

constexpr u64 kMaxHeaderBytes = 100'000'000;

u64 get_stored_element_bytes(const std::string& dtype) {
  static const std::map<std::string, u64> sizes = {{"F64", 8}, {"I64", 8}, {"U64", 8},  {"F32", 4},     {"I32", 4},
                                                   {"U32", 4}, {"F16", 2}, {"BF16", 2}, {"I16", 2},     {"U16", 2},
                                                   {"I8", 1},  {"U8", 1},  {"BOOL", 1}, {"F8_E4M3", 1}, {"F8_E5M2", 1}};
  const auto it = sizes.find(dtype);
  if (it == sizes.end()) throw_invalid_input("unknown dtype {}", format_json_value(dtype));
  return it->second;
}

std::vector<i64> get_unsigned_array(const Json& entry, const char* key) {
  const auto is_nonnegative_integer = [](const Json& value) {
    return value.is_number_unsigned() && value.get<i64>() >= 0;
  };
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || !std::all_of(list->begin(), list->end(), is_nonnegative_integer)) {
    throw_invalid_input("{} must be a list of non-negative integers", key);
  }
  return *list;
}

StoredTensor parse_entry(const Json& entry, std::string_view data) {
  if (!entry.contains("dtype") || !entry["dtype"].is_string()) throw_invalid_input("missing dtype");
  StoredTensor tensor{entry["dtype"], get_unsigned_array(entry, "shape")};
  const std::vector<i64> range = get_unsigned_array(entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1] || range[1] > std::ssize(data)) {
    throw_invalid_input("data_offsets {} are out of range for {} bytes of data; the file may be truncated", range,
                        data.size());
  }
  tensor.bytes = data.substr(range[0], range[1] - range[0]);
  u64 expected_bytes = get_stored_element_bytes(tensor.dtype);
  bool overflowed = false;
  for (const i64 dimension : tensor.shape)
    overflowed |= __builtin_mul_overflow(expected_bytes, dimension, &expected_bytes);
  if (overflowed || expected_bytes != tensor.bytes.size()) {
    throw_invalid_input("the data size of {} bytes does not match a {} tensor of shape {}", tensor.bytes.size(),
                        tensor.dtype, tensor.shape);
  }
  return tensor;
}

float half_to_float(u16 half) {
  const u32 magnitude = half & 0x7fffU;
  const u32 rebias = magnitude >= 0x7c00U ? 0x70000000U : 0x38000000U;  // infinity and NaN keep an all-ones exponent
  const float value =
      magnitude < 0x400U ? static_cast<float>(magnitude) * 0x1p-24F : std::bit_cast<float>((magnitude << 13) + rebias);
  return (half & 0x8000U) != 0 ? -value : value;
}

template <class Convert>
void convert_to_floats(const char* source, std::span<float> destination, Convert convert) {
#pragma omp simd
  for (size_t i = 0; i < destination.size(); ++i) {
    u16 bits = 0;
    std::memcpy(&bits, source + i * sizeof bits, sizeof bits);
    destination[i] = convert(bits);
  }
}

/// Fills `destination` with the elements starting at `start_index`, converted to fp32.
void read_floats(const StoredTensor& tensor, i64 start_index, std::span<float> destination) {
  if (tensor.dtype == std::string_view("F32")) {
    tensor.bytes.copy(reinterpret_cast<char*>(destination.data()), destination.size_bytes(),
                      start_index * sizeof(float));
  } else if (tensor.dtype == std::string_view("BF16")) {
    convert_to_floats(tensor.bytes.data() + start_index * sizeof(u16), destination,
                      [](u16 bits) { return to_float(bf16{bits}); });
  } else {
    convert_to_floats(tensor.bytes.data() + start_index * sizeof(u16), destination,
                      [](u16 bits) { return half_to_float(bits); });
  }
}

/// Fills `destination` with complete columns of `matrix` (rows of its transpose), starting at column `start_index`.
void read_columns(const StoredTensor& matrix, i64 start_index, std::span<float> destination) {
  // Tiling makes both reads and writes cover whole cache lines. kPadding avoids cache set conflicts within a column.
  constexpr i64 kTileRows = 32;
  constexpr i64 kTileColumns = 256;
  constexpr i64 kPadding = 16;
  const i64 row_count = matrix.shape[0];
  const i64 column_count = std::ssize(destination) / row_count;
#pragma omp parallel for collapse(2) if (column_count * row_count > 32 * kTileRows * kTileColumns)
  for (i64 row_offset = 0; row_offset < row_count;
       row_offset += kTileRows) {  // outermost: threads then touch distinct pages first
    for (i64 column_offset = 0; column_offset < column_count; column_offset += kTileColumns) {
      const i64 tile_columns = std::min(kTileColumns, column_count - column_offset);
      const i64 tile_rows = std::min(kTileRows, row_count - row_offset);
      float tile[kTileRows][kTileColumns + kPadding];
      for (i64 r = 0; r < tile_rows; ++r)
        read_floats(matrix, (row_offset + r) * matrix.shape[1] + start_index + column_offset,
                    std::span(tile[r], tile_columns));
      for (i64 c = 0; c < tile_columns; ++c) {
#pragma omp simd
        for (i64 r = 0; r < tile_rows; ++r) destination[(column_offset + c) * row_count + row_offset + r] = tile[r][c];
      }
    }
  }
}

void append_as_bf16(AsyncFileWriter& file, std::string_view floats) {
  std::array<bf16, 4096> rounded{};
  for (size_t count = 0; !floats.empty(); floats.remove_prefix(count * sizeof(float))) {
    count = std::min(rounded.size(), floats.size() / sizeof(float));
    const char* const source = floats.data();
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      float value = 0;
      std::memcpy(&value, source + i * sizeof value, sizeof value);
      rounded[i].bits = to_bf16(value).bits;
    }
    file.append(to_byte_view(std::span(rounded).first(count)));
  }
}

}  // namespace

void StoredTensor::check_float_dtype() const {
  if (dtype != "F32" && dtype != "F16" && dtype != "BF16")
    throw_invalid_input("unsupported dtype {}; expected F32, F16 or BF16", dtype);
}

StoredTensor StoredTensor::slice(i64 start_index, i64 count) const {
  return {dtype,
          {count},
          bytes.substr(start_index * get_stored_element_bytes(dtype), count * get_stored_element_bytes(dtype))};
}

void StoredTensor::for_each_chunk(bool transposed, std::vector<float>& scratch,
                                  const std::function<void(std::string_view)>& callback) const {
  constexpr i64 kChunkElements = i64{1} << 20;
  check_float_dtype();
  if (bytes.empty()) return;
  const auto element_count = static_cast<i64>(bytes.size() / get_stored_element_bytes(dtype));
  const i64 alignment = transposed ? shape[0] : 1;
  const i64 chunk_size = std::max<i64>(kChunkElements / alignment, 1) * alignment;
  for (i64 start_index = 0; start_index < element_count; start_index += chunk_size) {
    const i64 count = std::min(chunk_size, element_count - start_index);
    if (dtype == "F32" && !transposed) {
      callback(slice(start_index, count).bytes);
      continue;
    }
    scratch.resize(std::max<size_t>(scratch.size(), count));
    const std::span<float> chunk(scratch.data(), count);
    (transposed ? read_columns : read_floats)(*this, start_index / alignment, chunk);
    callback(to_byte_view(chunk));
  }
}

std::vector<float> StoredTensor::to_floats(bool transposed) const {
  std::vector<float> values(bytes.size() / get_stored_element_bytes(dtype));
  std::vector<float> scratch;
  char* destination = reinterpret_cast<char*>(values.data());
  for_each_chunk(transposed, scratch,
                 [&](std::string_view chunk) { destination += chunk.copy(destination, chunk.size()); });
  return values;
}

StoredTensors parse_safetensors(std::string_view file) {
  if (file.starts_with("version https://git-lfs"))
    throw_invalid_input("the file is a Git LFS pointer; run `git lfs pull`");
  const u64 header_bytes = read_value<u64>(file, 0);
  if (file.size() < sizeof(u64) || header_bytes > std::min(kMaxHeaderBytes, file.size() - sizeof(u64))) {
    throw_invalid_input(
        "not a safetensors file, or truncated: the declared header size is {} bytes and the file size is {}",
        header_bytes, file.size());
  }
  const Json header = parse_json_object(file.substr(sizeof(u64), header_bytes));
  const std::string_view data = file.substr(sizeof(u64) + header_bytes);

  StoredTensors tensors;
  std::vector<std::pair<const char*, size_t>> ranges;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    const StoredTensor& tensor = tensors[item.key()] =
        with_error_context(format_json_value(item.key()), [&] { return parse_entry(item.value(), data); });
    ranges.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  std::sort(ranges.begin(), ranges.end());
  ranges.emplace_back(data.data() + data.size(), 0);
  const char* expected_start = data.data();
  for (const auto& [start, size] : ranges) {
    if (start != expected_start)
      throw_invalid_input("tensors overlap or leave a gap at data offset {}", expected_start - data.data());
    expected_start += size;
  }
  return tensors;
}

std::map<std::string, std::string> parse_shard_index(std::string_view text) {
  const Json index = parse_json_object(text);
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty())
    throw_invalid_input("missing weight_map (tensor names to file names)");
  std::map<std::string, std::string> files;
  for (const auto& item : weight_map->items()) {
    const std::string file = item.value().is_string() ? item.value().get<std::string>() : "";
    if (file.empty() || file[0] == '.' || file.find('/') != std::string::npos || file.find('\0') != std::string::npos) {
      throw_invalid_input("weight_map maps {} to {}, which is not a file name in the same directory",
                          format_json_value(item.key()), format_json_value(item.value()));
    }
    files[item.key()] = file;
  }
  return files;
}

SafetensorsFile::SafetensorsFile(const fs::path& path)
    : file_(path), tensors_(with_error_context(path.string(), [&] { return parse_safetensors(file_.get_bytes()); })) {}

TensorWriter::TensorWriter(const fs::path& path, std::string_view header, DType dtype) : file_(path), dtype_(dtype) {
  file_.append(header);
}

void TensorWriter::append(const StoredTensor& tensor, bool transposed) {
  tensor.for_each_chunk(transposed, scratch_, [this](std::string_view chunk) {
    dtype_ == DType::f32 ? file_.append(chunk) : append_as_bf16(file_, chunk);
  });
}

std::string write_safetensors(const fs::path& path, const std::vector<TensorToSave>& tensors, DType dtype) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  i64 offset = 0;
  for (const TensorToSave& tensor : tensors) {
    const i64 tensor_bytes =
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), get_element_bytes(dtype), std::multiplies());
    header[tensor.name] = {{"dtype", dtype == DType::f32 ? "F32" : "BF16"},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor_bytes}}};
    offset += tensor_bytes;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const u64 header_bytes = text.size();

  TensorWriter writer(path, std::string(to_byte_view(std::span(&header_bytes, 1))) + text, dtype);
  for (const TensorToSave& tensor : tensors) writer.append(tensor.get_data(), tensor.transposed);
  return writer.finish();
}

}  // namespace kiln
