// 1-bit gradient compression with error feedback, based on 1-bit SGD (Seide et al., 2014).
//
// A row is encoded as one 32-bit word with two bf16 quantization levels, followed by one bit per element. The levels
// are the means of the negative and of the non-negative elements. The quantization error is added to the row's next
// input.
#pragma once

#include "abi/one_bit.h"

namespace kiln {

inline bool is_high_level(float value) { return value >= 0; }

struct QuantizationLevels {
  u32 packed_levels;

  /// The sums are doubles so that the summation order, which differs between devices, does not affect the result.
  static QuantizationLevels from_sums(double low_sum, double high_sum, i64 high_count, i64 element_count) {
    const auto compute_bf16_mean = [](double sum, i64 count) {
      return __builtin_bit_cast(u32, static_cast<float>(count > 0 ? sum / static_cast<double>(count) : 0)) >> 16;
    };
    return {compute_bf16_mean(low_sum, element_count - high_count) | compute_bf16_mean(high_sum, high_count) << 16};
  }

  [[nodiscard]] float get_level(bool is_high) const {
    return __builtin_bit_cast(float, (is_high ? packed_levels >> 16 : packed_levels) << 16);
  }

  /// If this is false, every rank skips the update, and the row's error feedback must remain unchanged.
  [[nodiscard]] bool is_finite() const {
    return (~packed_levels & 0x7f80U) != 0 && (~packed_levels & 0x7f800000U) != 0;
  }
};

inline float decode_one_bit(const u32* code, i64 index) {
  return QuantizationLevels{code[0]}.get_level(
      (code[1 + index / kBitsPerCodeWord] >> (index % kBitsPerCodeWord) & 1U) != 0);
}

}  // namespace kiln
