// Position-dependent parts of attention: the mask bounds, which are declared in abi/, and the RoPE angles.
#pragma once

#include "abi/attention_bounds.h"

namespace kiln {

/// The RoPE angle per position of elements (pair, pair + head_dim / 2), in units of 2 pi / 2^32. Integer multiplication
/// wraps exactly modulo 2 pi, so the precision of the angle does not depend on the position.
constexpr u32 compute_inv_freq_fixed_point(double frequency_ratio, int pair) {
  double inv_freq = 4294967296.0 / 6.283185307179586;
  for (int i = 0; i < pair; ++i) inv_freq *= frequency_ratio;
  return static_cast<u32>(inv_freq);
}

/// Returns position * inv_freq in radians, reduced to [-pi, pi].
constexpr float compute_rope_angle(u32 position, u32 inv_freq) {
  return static_cast<float>(static_cast<i32>(position * inv_freq)) * (3.14159265F / 2147483648.0F);
}

}  // namespace kiln
