// int8 weight quantization, shared by the reference and the kernel so that both round identically.
#pragma once

#include "abi/int8.h"
#include "math/scalar.h"

namespace kiln {

constexpr float kMaxInt8 = 127;

inline i8 round_to_int8(float standardized, float scale) {
  return static_cast<i8>(scale > 0 ? lrintf(standardized / scale) : 0);
}

}  // namespace kiln
