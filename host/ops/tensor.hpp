#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "base/dtype.hpp"

namespace kiln {

class CollectiveTransport;

/// A handle to a dense row-major matrix in one of a program's buffers. A default-constructed Tensor is absent.
struct Tensor {
  static constexpr int kAbsent = -1;
  static constexpr int kInWorkspace = -2;

  int buffer_index = kAbsent;
  i64 offset = 0;  // in bytes
  DType dtype = DType::f32;
  i64 row_count = 0;
  i64 column_count = 0;

  explicit operator bool() const { return buffer_index != kAbsent; }
  [[nodiscard]] i64 size() const { return row_count * column_count; }
  [[nodiscard]] i64 get_size_bytes() const { return size() * get_element_bytes(dtype); }

  [[nodiscard]] Tensor slice_rows(i64 first_row, i64 slice_row_count) const {
    return {buffer_index, offset + first_row * column_count * get_element_bytes(dtype), dtype, slice_row_count,
            column_count};
  }

  /// A view of the same elements with shape [new_row_count, size() / new_row_count].
  [[nodiscard]] Tensor reshape_rows(i64 new_row_count) const {
    return {buffer_index, offset, dtype, new_row_count, size() / new_row_count};
  }
  bool operator==(const Tensor&) const = default;
};

/// The base addresses of a program's buffers, in host or device memory. Resolves Tensor handles to pointers.
struct BufferTable {
  std::vector<std::byte*> buffers;
  std::byte* workspace = nullptr;            // scratch memory, valid only while the current op runs
  CollectiveTransport* transport = nullptr;  // used by collectives on the CPU backend

  /// Returns null if `tensor` is absent.
  template <class T = float>
  [[nodiscard]] T* get_pointer(const Tensor& tensor) const {
    if (!tensor) return nullptr;
    std::byte* const base = tensor.buffer_index == Tensor::kInWorkspace ? workspace : buffers[tensor.buffer_index];
    return reinterpret_cast<T*>(base + tensor.offset);
  }
};

enum class Access { read, write, update };

/// One tensor field of an op. Access::write means that the op overwrites every element.
struct Operand {
  std::string_view name;
  Tensor* tensor;
  Access access;
};

using Operands = std::vector<Operand>;

constexpr Access get_output_access(bool accumulate) { return accumulate ? Access::update : Access::write; }

}  // namespace kiln
