#pragma once

#include "graph/backend.hpp"

namespace kiln {

/// A standalone copy of an op whose operands lie in one buffer, separated by guard bytes.
struct GuardedLayout {
  static constexpr i64 kGuardBytes = 1024;
  Op op;
  i64 total_bytes = kGuardBytes;

  /// With `upcast_to_fp32`, bf16 operands become fp32.
  GuardedLayout(Op original_op, bool upcast_to_fp32);
};

/// Uploads valid random values for the non-floating-point operands of `layout`, which starts at device address
/// `buffer`.
void upload_test_indices(const GuardedLayout& layout, Backend& backend, std::byte* buffer);

/// Valid random inputs for an op, and the outputs that a reference computes from them in fp32.
class OpTestCase {
 public:
  using ReferenceFunction = void (*)(const Op&, const BufferTable&);

  OpTestCase(const Op& op, ReferenceFunction reference);

  /// Returns the op's initial buffer, in the GuardedLayout with the original dtypes. Guards and outputs contain NaN.
  [[nodiscard]] std::span<const std::byte> get_initial_buffer() const {
    return {initial_buffer_.get(), static_cast<size_t>(layout_.total_bytes)};
  }

  struct ComparisonResult {
    double error_ratio = 0;     // maximum of error / tolerance over all outputs
    std::string error_message;  // empty if the comparison passed
  };

  /// Compares the outputs in `result_buffer` with the reference, and checks that inputs and guards are unchanged.
  [[nodiscard]] ComparisonResult compare_outputs(std::span<const std::byte> result_buffer) const;

 private:
  void synchronize_inputs();

  GuardedLayout layout_, reference_layout_;
  std::shared_ptr<std::byte> initial_buffer_, reference_buffer_;
};

/// Equivalent to `memcmp(a, b, byte_count) == 0`, but multithreaded.
bool are_bytes_equal(const std::byte* a, const std::byte* b, i64 byte_count);

}  // namespace kiln
