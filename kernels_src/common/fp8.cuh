// Quantization to the FP8 format selected by FP8_FORMAT. Requires sm_89 or later.
#pragma once

#include "abi/fp8.h"
#include "common/mma.cuh"
#include "common/reduce.cuh"

namespace kiln {

constexpr auto kFp8Format = static_cast<Fp8Format>(FP8_FORMAT);

/// Per-thread quantizer for one tensor: scales and converts values, and tracks their absolute maximum (amax).
class Fp8Quantizer {
 public:
  /// The quantized tensor is `dequant_scale` times the input values. Pass the same `dequant_scale` to `publish_amax`.
  explicit Fp8Quantizer(const Fp8Scale* scale_state, float dequant_scale = 1)
      : scale_(FP8_FORMAT ? scale_state->scale * dequant_scale : 0) {}

  /// Quantizes four values and packs them into 32 bits, with `a` in the least significant byte.
  u32 operator()(float a, float b, float c, float d) {
    amax_ = fmaxf(fmaxf(amax_, fmaxf(fabsf(a), fabsf(b))), fmaxf(fabsf(c), fabsf(d)));
    // Workaround: NVRTC 12.9 leaves one 16-bit half undefined if it can prove that both halves are equal, as in a row
    // of zeros. The fmaf with addend 0 prevents that proof.
    const u16 low = convert_pair(a * scale_, b * scale_);
    const u16 high = convert_pair(fmaf(c, scale_, 0), d * scale_);
    u32 packed;
    asm("mov.b32 %0, {%1, %2};" : "=r"(packed) : "h"(low), "h"(high));
    return packed;
  }

  /// Merges this warp's amax into `scale_state`. All lanes must call it, after their last value. atomicMax is
  /// order-independent, so the result is deterministic.
  void publish_amax(Fp8Scale* scale_state, float dequant_scale = 1) const {
    const u32 amax_bits = __float_as_uint(warp_reduce<32>(amax_, MaxOp{}) * dequant_scale);
    if (get_lane_id() == 0) atomicMax(reinterpret_cast<u32*>(&scale_state->amax), amax_bits);
  }

 private:
  static u16 convert_pair(float low, float high) {
    u16 packed;
    if constexpr (kFp8Format == Fp8Format::e4m3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
    }
    return packed;
  }

  float scale_;
  float amax_ = 0;
};

}  // namespace kiln
