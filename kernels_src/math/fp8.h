// Delayed scaling of FP8 tensors.
//
// Each tensor has one power-of-two scale computed from earlier steps, so the kernel that produces it can write FP8
// directly. That kernel also records the amax (maximum absolute value). If the amax shows that the scale was wrong, the
// step's gradients are discarded and recomputed with the corrected scales, so no update uses saturated values.
#pragma once

#include "abi/fp8.h"

namespace kiln {

struct Fp8ScalingConfig {
  float max_value;         // the maximum finite value of the format
  float overflow_margin;   // the factor by which a value may exceed amax_history without saturating
  float underflow_margin;  // the factor by which amax may be below amax_history before too many values underflow
  float initial_amax;      // the initial value of amax_history
};

constexpr Fp8ScalingConfig get_fp8_scaling_config(Fp8Format format) {
  return format == Fp8Format::e4m3 ? Fp8ScalingConfig{448, 4, 32, 2} : Fp8ScalingConfig{57344, 32, 256, 1e-5F};
}

/// Checks one scale against the amax of the completed step, computes the scale for the next step, and resets amax.
inline Fp8ScaleStatus update_fp8_scale(Fp8Scale& state, Fp8Format format) {
  constexpr float kAmaxDecay = 0.97F;
  const Fp8ScalingConfig config = get_fp8_scaling_config(format);
  if (state.amax_history == 0) state.amax_history = config.initial_amax;
  // Any scale suits zeros. No scale suits non-finite values, and the optimizer skips that update.
  const bool is_amax_valid = state.amax > 1e-30F && state.amax < 1e30F;
  const bool has_saturated = is_amax_valid && state.amax * state.scale > config.max_value;
  const bool has_underflowed = is_amax_valid && state.amax * config.underflow_margin < state.amax_history;
  if (is_amax_valid)
    state.amax_history =
        has_underflowed || state.amax > state.amax_history * kAmaxDecay ? state.amax : state.amax_history * kAmaxDecay;
  const float max_scale = config.max_value / (state.amax_history * config.overflow_margin);
  state.scale = __builtin_bit_cast(float, __builtin_bit_cast(u32, max_scale) & 0x7f800000U);
  state.scale_inv = 1 / state.scale;
  state.amax = 0;
  return {has_saturated ? 1.0F : 0.0F, has_underflowed ? 1.0F : 0.0F};
}

}  // namespace kiln
