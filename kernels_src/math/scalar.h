// Scalar functions whose implementations differ between the host compiler and NVRTC.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

namespace kiln {

#ifdef __CUDACC_RTC__
inline float fast_exp(float x) { return __expf(x); }
inline float fast_divide(float a, float b) { return __fdividef(a, b); }
#else
inline float fast_exp(float x) { return expf(x); }
inline float fast_divide(float a, float b) { return a / b; }
#endif

/// Clamps x to [low, high]. Unlike fminf and fmaxf, this propagates NaN and can be auto-vectorized.
inline float clamp_scalar(float x, float low, float high) {
  const float lower_bounded = x < low ? low : x;
  return lower_bounded > high ? high : lower_bounded;
}

}  // namespace kiln
