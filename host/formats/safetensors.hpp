#pragma once

#include <functional>
#include <map>

#include "base/dtype.hpp"
#include "base/os/async_file_writer.hpp"

namespace kiln {

using Shape = std::vector<i64>;

struct StoredTensor {
  std::string dtype;
  Shape shape;
  std::string_view bytes;  // not aligned

  /// Throws unless `dtype` is F32, F16 or BF16. `for_each_chunk` and `to_floats` have the same requirement.
  void check_float_dtype() const;

  /// Returns a 1-D view of `count` elements starting at `start_index`.
  [[nodiscard]] StoredTensor slice(i64 start_index, i64 count) const;

  /// Calls `callback` with consecutive chunks of the values as fp32 bytes; if `transposed`, those of the matrix's
  /// transpose. Values that need conversion are staged in `scratch`, in chunks that fit in the CPU cache.
  void for_each_chunk(bool transposed, std::vector<float>& scratch,
                      const std::function<void(std::string_view)>& callback) const;

  [[nodiscard]] std::vector<float> to_floats(bool transposed = false) const;
};

/// Returns an fp32 view of `values`, which must outlive the result.
inline StoredTensor make_float_tensor_view(std::span<const float> values, Shape shape) {
  return {"F32", std::move(shape), to_byte_view(values)};
}

using StoredTensors = std::map<std::string, StoredTensor>;

/// Parses the header and validates it against the data section. The result points into `file`.
StoredTensors parse_safetensors(std::string_view file);

/// Parses model.safetensors.index.json into a map from tensor name to file name. The files must be in the same
/// directory as the index.
std::map<std::string, std::string> parse_shard_index(std::string_view text);

class SafetensorsFile {
 public:
  explicit SafetensorsFile(const fs::path& path);

  [[nodiscard]] const StoredTensors& get_tensors() const { return tensors_; }

 private:
  MappedFile file_;
  StoredTensors tensors_;
};

struct TensorToSave {
  std::string name;
  Shape shape;
  std::function<StoredTensor()> get_data;  // the result must stay valid until the next tensor's get_data call
  bool transposed = false;
};

/// Writes a file that consists of `header` followed by tensor data converted to `dtype` (fp32 or bf16).
class TensorWriter {
 public:
  TensorWriter(const fs::path& path, std::string_view header, DType dtype);

  void append(const StoredTensor& tensor, bool transposed = false);

  /// Blocks until the file is synced to disk, and returns its checksum.
  std::string finish() { return file_.finalize(); }

 private:
  AsyncFileWriter file_;
  DType dtype_;
  std::vector<float> scratch_;
};

/// Writes `tensors` as fp32 or bf16, blocks until the file is synced to disk, and returns its checksum.
std::string write_safetensors(const fs::path& path, const std::vector<TensorToSave>& tensors, DType dtype = DType::f32);

}  // namespace kiln
