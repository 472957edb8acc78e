// FP8 conversion on the host, with the same rounding as the GPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "base/dtype.hpp"
#include "math/fp8.h"

namespace kiln {

constexpr Fp8Format get_fp8_format(DType dtype) {
  if (dtype == DType::e4m3) return Fp8Format::e4m3;
  return dtype == DType::e5m2 ? Fp8Format::e5m2 : Fp8Format::none;
}

class Fp8Codec {
 public:
  explicit Fp8Codec(DType dtype)
      : dropped_bits_(dtype == DType::e4m3 ? 20 : 21),
        rebias_(dtype == DType::e4m3 ? 0x1p120F : 0x1p112F),
        min_normal_(dtype == DType::e4m3 ? 0x1p-6F : 0x1p-14F),
        subnormal_step_(dtype == DType::e4m3 ? 0x1p-9F : 0x1p-16F),
        max_finite_(get_fp8_scaling_config(get_fp8_format(dtype)).max_value) {}

  /// Rounds to nearest even. Values out of range saturate to the maximum finite value.
  [[nodiscard]] u8 encode(float value) const {
    if (std::isnan(value)) return kNan;
    const float magnitude = std::min(std::abs(value), max_finite_);
    const u32 sign = std::signbit(value) ? 0x80 : 0;
    if (magnitude < min_normal_) return sign | static_cast<u32>(std::nearbyint(magnitude / subnormal_step_));
    const u32 bits = std::bit_cast<u32>(magnitude / rebias_);
    return sign | (bits + (1U << (dropped_bits_ - 1)) - 1 + (bits >> dropped_bits_) % 2) >> dropped_bits_;
  }

  [[nodiscard]] float decode(u8 byte) const {
    const u32 bits = byte % 0x80;
    if (bits == kNan) return NAN;
    const float subnormal = static_cast<float>(bits) * subnormal_step_;
    const float magnitude = subnormal < min_normal_ ? subnormal : std::bit_cast<float>(bits << dropped_bits_) * rebias_;
    return byte >= 0x80 ? -magnitude : magnitude;
  }

 private:
  static constexpr u8 kNan = 0x7f;

  int dropped_bits_;  // low mantissa bits of an fp32 value that the format discards
  float rebias_;      // 2^(127 - the format's exponent bias), which converts between the two biases
  float min_normal_, subnormal_step_, max_finite_;
};

}  // namespace kiln
