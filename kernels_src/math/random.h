// Counter-based random numbers: each is a pure function of a key and an index. The values are therefore the same for
// every backend, thread count and tile size, and the backward pass regenerates a dropout mask instead of storing it.
#pragma once

#include "abi/common.h"
#include "math/scalar.h"

namespace kiln {

/// Element `index` of the SplitMix64 sequence seeded with `key`. Also used to derive one key from another.
constexpr u64 random_bits(u64 key, u64 index) {
  u64 x = key + (index + 1) * 0x9e3779b97f4a7c15UL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9UL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebUL;
  return x ^ (x >> 31);
}

constexpr u64 derive_rng_key(u64 seed, RandomStream stream) {
  return random_bits(random_bits(seed, 0), static_cast<u64>(stream));
}

/// A standard normal value, by the Box-Muller transform.
inline float random_normal(u64 key, u64 index) {
  const u64 bits = random_bits(key, index);
  const float u1 = static_cast<float>(static_cast<i32>(bits >> 40) + 1) * 0x1p-24F;
  const float u2 = static_cast<float>(static_cast<i32>(bits & 0xffffff)) * 0x1p-24F;
  return sqrtf(-2 * logf(u1)) * cosf(6.2831853F * u2);
}

/// The dropout mask of one op at one step. Each row uses a 64-bit hash, and each element a cheaper 32-bit hash.
class DropoutMask {
 public:
  /// `rows_per_sequence` is the number of rows of the masked tensor per sequence of the batch.
  DropoutMask(DropoutParams params, i64 rows_per_sequence) {
    if (params.dropout_p == 0) return;
    key_ = random_bits(random_bits(derive_rng_key(params.state->seed, RandomStream::dropout), params.state->step),
                       params.id);
    first_row_ = params.state->first_sequence_index * rows_per_sequence;
    threshold_ = static_cast<u32>(params.dropout_p * 0x1p32F);
    keep_scale_ = 1 / (1 - params.dropout_p);
  }

  u32 get_row_seed(i64 row) const { return static_cast<u32>(random_bits(key_, first_row_ + row)); }

  /// Returns 0 for a dropped element, otherwise 1 / (1 - dropout_p).
  float get_scale(u32 row_seed, u32 column) const {
    u32 x = row_seed + column * 0x9e3779b9U;
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x >= threshold_ ? keep_scale_ : 0;
  }

 private:
  u64 key_ = 0;
  i64 first_row_ = 0;
  u32 threshold_ = 0;
  float keep_scale_ = 1;
};

}  // namespace kiln
