#pragma once

#include <bit>
#include <string_view>

#include "abi/common.h"

namespace kiln {

enum class DType { f32, bf16, e4m3, e5m2, i32, i8, bytes };

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

constexpr i64 get_element_bytes(DType dtype) {
  if (is_fp8(dtype) || dtype == DType::i8 || dtype == DType::bytes) return 1;
  return dtype == DType::bf16 ? 2 : 4;
}

constexpr std::string_view get_name(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "bf16", "e4m3", "e5m2", "i32", "int8", "bytes"};
  return kNames[static_cast<int>(dtype)];
}

inline float to_float(bf16 value) { return std::bit_cast<float>(static_cast<u32>(value.bits) << 16); }

/// Converts a finite `value` with round-to-nearest-even.
inline bf16 to_bf16(float value) {
  const u32 bits = std::bit_cast<u32>(value);
  return {static_cast<u16>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
}

}  // namespace kiln
