// Rotary position embedding (RoPE). ROPE_FREQUENCY_RATIO_BITS is the bit pattern of a double: the ratio between the
// frequencies of consecutive pairs of a head. 0 disables RoPE.
#pragma once

#include "common/vector_io.cuh"
#include "math/positions.h"

namespace kiln {

/// Fixed-point inverse frequency of each pair, computed at compile time (see math/positions.h).
struct InvFreqTable {
  u32 inv_freq[ceil_div(HEAD_DIM, 2)] = {};

  constexpr InvFreqTable() {
    for (int pair_index = 0; ROPE_FREQUENCY_RATIO_BITS != 0 && pair_index < HEAD_DIM / 2; ++pair_index) {
      inv_freq[pair_index] =
          compute_inv_freq_fixed_point(__builtin_bit_cast(double, i64{ROPE_FREQUENCY_RATIO_BITS}), pair_index);
    }
  }
};

__device__ constexpr InvFreqTable kInvFreqTable;

enum class RopeDirection { inverse = -1, forward = 1 };

/// Rotates (x1, x2), which are elements pair_index and pair_index + HEAD_DIM / 2 of a head, by the angle of `position`.
template <RopeDirection kDirection>
inline void rotate_pair(float& x1, float& x2, int position, int pair_index) {
  if constexpr (ROPE_FREQUENCY_RATIO_BITS != 0) {
    const float angle = static_cast<int>(kDirection) * compute_rope_angle(position, kInvFreqTable.inv_freq[pair_index]);
    const float cosine = __cosf(angle);
    const float sine = __sinf(angle);
    const float rotated_x1 = x1 * cosine - x2 * sine;
    x2 = x2 * cosine + x1 * sine;
    x1 = rotated_x1;
  }
}

}  // namespace kiln
