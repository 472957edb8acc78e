// Sampling functions shared by the reference and the kernels, which must give identical results.
#pragma once

#include "abi/sampling.h"
#include "math/random.h"

namespace kiln {

/// A uniform random number in [0, 1) for rejection sampling attempt `attempt` at the token after `position`.
inline float random_uniform(u64 rng_key, i32 position, i32 attempt) {
  return static_cast<float>(static_cast<i32>(random_bits(random_bits(rng_key, position), attempt) >> 40)) * 0x1p-24F;
}

inline float penalize_score(float score, float penalty) { return score < 0 ? score * penalty : score / penalty; }

}  // namespace kiln
