// Vectorized loads and stores. Memory holds fp32 or bf16; arithmetic is always in fp32.
#pragma once

#include "abi/common.h"
#include "common/pdl.cuh"

namespace kiln {

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2E = 1.44269504F;

/// Usable in constant expressions, unlike CUDA's built-in min.
template <class T>
constexpr T minimum(T a, T b) {
  return a < b ? a : b;
}

/// Usable in constant expressions, unlike CUDA's built-in max.
constexpr int maximum(int a, int b) { return b < a ? a : b; }

/// Elements of T per vectorized access: the largest power of two that fits in 16 bytes and divides `row_length`.
template <class T = Element>
constexpr int get_vector_size(i64 row_length) {
  int vector_size = 16 / sizeof(T);
  while (row_length % vector_size != 0) vector_size /= 2;
  return vector_size;
}

template <int kThreads>
inline i64 get_global_thread_index() {
  return static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x;
}

inline float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// N fp32 values in registers. Use only compile-time indices; dynamic indexing moves the array to local memory.
template <int N>
struct FloatVector {
  float values[N] = {};

  float& operator[](int i) { return values[i]; }
  float operator[](int i) const { return values[i]; }

  FloatVector& operator+=(const FloatVector& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] += other[i];
    return *this;
  }
};

/// N elements in their memory representation, aligned for vectorized load and store instructions.
template <class T, int N>
struct alignas(minimum<int>(16, sizeof(T) * N)) AlignedArray {
  T elements[N];
};

/// Rounds two values to bf16 (round to nearest even) and packs them, with `low` in bits 0 to 15.
inline u32 pack_bf16x2(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
#else  // before sm_80, bf16 is used only for gradient communication
  const auto round_to_nearest_even = [](u32 bits) {
    return (bits << 1 > 0xff000000U ? 0x7fff0000 : bits + 0x7fff + bits / 0x10000 % 2) >> 16;
  };
  return round_to_nearest_even(__float_as_uint(high)) << 16 | round_to_nearest_even(__float_as_uint(low));
#endif
}

/// Returns `x` rounded to the precision of T.
template <class T>
inline float round_to_dtype(float x) {
  if constexpr (sizeof(T) == 2) return __uint_as_float(pack_bf16x2(0, x));
  return x;
}

template <int N>
inline FloatVector<N> load_elements(const float* source) {
  const auto packed = *reinterpret_cast<const AlignedArray<float, N>*>(source);
  FloatVector<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = packed.elements[i];
  return result;
}

template <int N>
inline FloatVector<N> load_elements(const bf16* source) {
  FloatVector<N> result;
  if constexpr (N == 1) {
    result[0] = __uint_as_float(static_cast<u32>(source->bits) << 16);
  } else {
    const auto pairs = *reinterpret_cast<const AlignedArray<u32, N / 2>*>(source);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      result[2 * i] = __uint_as_float(pairs.elements[i] << 16);
      result[2 * i + 1] = __uint_as_float(pairs.elements[i] & 0xffff0000U);
    }
  }
  return result;
}

template <int N>
inline void store_elements(float* destination, const FloatVector<N>& values) {
  AlignedArray<float, N> packed;
#pragma unroll
  for (int i = 0; i < N; ++i) packed.elements[i] = values[i];
  *reinterpret_cast<AlignedArray<float, N>*>(destination) = packed;
}

template <int N>
inline void store_elements(bf16* destination, const FloatVector<N>& values) {
  if constexpr (N == 1) {
    destination->bits = static_cast<u16>(pack_bf16x2(values[0], 0));
  } else {
    AlignedArray<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs.elements[i] = pack_bf16x2(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<AlignedArray<u32, N / 2>*>(destination) = pairs;
  }
}

/// Adds `values` to `destination`. Not atomic: no other thread may access these elements.
template <int N>
inline void accumulate_elements(float* destination, FloatVector<N> values) {
  store_elements(destination, values += load_elements<N>(destination));
}

}  // namespace kiln
