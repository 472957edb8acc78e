// Vectors of 8 consecutive elements, as the tensor core decode_linear kernels hold them in registers.
#pragma once

#include "decode_linear/decode_linear.cuh"

namespace kiln {

using WeightVector = AlignedArray<u32, 2 * sizeof(Weight)>;
using Bf16Vector = AlignedArray<u32, 4>;

inline Bf16Vector to_bf16_vector(const WeightVector& vector) {
#if INT8_WEIGHTS
  // Inserting a byte into the mantissa of 2^23 gives an exact float, and is faster than a conversion instruction.
  Bf16Vector pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto convert_byte = [biased = vector.elements[i / 2] ^ 0x80808080U](int byte) {
      return __float_as_uint(__uint_as_float(__byte_perm(biased, 0x4b000000U, 0x7650 + byte)) - (0x1p23F + 128));
    };
    pairs.elements[i] = __byte_perm(convert_byte(i % 2 * 2), convert_byte(i % 2 * 2 + 1), 0x7632);
  }
  return pairs;
#else
  return vector;
#endif
}

inline FloatVector<8> to_floats(const Bf16Vector& vector) {
  return load_elements<8>(reinterpret_cast<const bf16*>(&vector));
}

}  // namespace kiln
