// 3xTF32: the warp-level GEMMs of mma.cuh for fp32 operands, with fp32 accuracy. TF32 has an 11-bit significand, so
// each operand is split into big + small TF32 terms and each MMA becomes three:
//   A * B ~= A.small * B.big + A.big * B.small + A.big * B.big
#pragma once

#include "common/mma.cuh"

namespace kiln {

/// N fp32 values, each split into big and small TF32 terms. Tensor cores truncate their inputs to TF32. Only operand A
/// is rounded to nearest, which costs one instruction and makes the omitted term, A.small * B.small, unbiased.
template <int N, bool kRoundToNearest>
struct Tf32x3Fragment {
  u32 big[N], small[N];

  void set_element(int i, float value) {
    big[i] = __float_as_uint(value) + (kRoundToNearest ? 0x1000 : 0);
    small[i] = __float_as_uint(value - __uint_as_float(big[i] & 0xffffe000U));
  }

  /// Loads four 8x4 fp32 matrices, which ldmatrix treats as 8x8 matrices of 16-bit elements.
  static Tf32x3Fragment load_from_smem(const float* row_address) {
    u32 bits[N];
    ldmatrix_x4<false>(bits, reinterpret_cast<const bf16*>(row_address));
    Tf32x3Fragment fragment;
#pragma unroll
    for (int i = 0; i < N; ++i) fragment.set_element(i, __uint_as_float(bits[i]));
    return fragment;
  }
};

using Tf32x3FragmentA = Tf32x3Fragment<4, true>;
template <int N>
using Tf32x3FragmentB = Tf32x3Fragment<N, false>;

/// accum [16, 8] += A [16, 8] * B [8, 8], with TF32 operands.
inline void mma_tf32(float (&accum)[4], const u32 (&a)[4], const u32* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// accum [16, 8] += A [16, 8 * kKSteps] * B [8 * kKSteps, 8]. Tensor cores accumulate with round toward zero, so they
/// compute only this short partial sum, small terms first. It is added to `accum` with round-to-nearest fp32 additions.
template <int kKSteps>
__forceinline__ void mma_tf32x3(float (&accum)[4], const Tf32x3FragmentA (&a)[kKSteps],
                                const Tf32x3FragmentB<2 * kKSteps>& b) {
  float partial[4] = {};
#pragma unroll
  for (int k = 0; k < kKSteps; ++k) {
    mma_tf32(partial, a[k].small, b.big + 2 * k);
    mma_tf32(partial, a[k].big, b.small + 2 * k);
  }
#pragma unroll
  for (int k = 0; k < kKSteps; ++k) mma_tf32(partial, a[k].big, b.big + 2 * k);
#pragma unroll
  for (int i = 0; i < 4; ++i) accum[i] += partial[i];
}

/// Operand A in fp32. It would need twice the registers of a bf16 FragmentA, so it remains in shared memory.
template <int K>
struct Fp32SmemOperandA {
  const SmemRow<K, float>* rows;

  void load_from_smem(const SmemRow<K, float>* source) { rows = source; }
};

template <int M, int N>
struct Tf32x3Accumulator : Accumulator<M, N> {
  static_assert(M == 16);

  /// *this += A * B^T, for B [N, K]. Tensor cores accumulate over all of K, so K must not exceed a head dimension.
  template <int K>
  __forceinline__ void accumulate_mma_transposed(const Fp32SmemOperandA<K>& a, const SmemRow<K, float>* b) {
    Accumulator<M, N> correction;
#pragma unroll 8
    for (int k = 0; k < K; k += 8) {
      const auto a_fragment =
          Tf32x3FragmentA::load_from_smem(&a.rows[get_lane_id() % 16].values[k + get_lane_id() / 16 * 4]);
#pragma unroll
      for (int n = 0; n < N; n += 16) {
        const auto b_fragment = Tf32x3FragmentB<4>::load_from_smem(
            &b[n + get_lane_id() / 16 * 8 + get_lane_id() % 8].values[k + get_lane_id() / 8 % 2 * 4]);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          mma_tf32(correction.values[0][n / 8 + i], a_fragment.small, b_fragment.big + 2 * i);
          mma_tf32(this->values[0][n / 8 + i], a_fragment.big, b_fragment.big + 2 * i);
          mma_tf32(correction.values[0][n / 8 + i], a_fragment.big, b_fragment.small + 2 * i);
        }
      }
    }
    this->for_each([&](float& value, int r, int c) { value += correction(r, c); });
  }

  /// *this += A * B, for B [K, N]. A lane holds columns 2i and 2i + 1 of A, whereas the instruction expects
  /// i and i + 4. The order of the K dimension is arbitrary, so the rows of B are read with the same permutation.
  template <int K>
  __forceinline__ void accumulate_mma(const Accumulator<M, K>& a, const SmemRow<N, float>* b) {
    Tf32x3FragmentA a_fragment[K / 8];
#pragma unroll
    for (int i = 0; i < K / 2; ++i) a_fragment[i / 4].set_element(i % 4, a.values[0][i / 4][i % 2 * 2 + i / 2 % 2]);
#pragma unroll
    for (int n = 0; n < N; n += 8) {
      Tf32x3FragmentB<K / 4> b_fragment;
#pragma unroll
      for (int i = 0; i < K / 4; ++i)
        b_fragment.set_element(i, b[i / 2 * 8 + get_lane_id() % 4 * 2 + i % 2].values[n + get_lane_id() / 4]);
      mma_tf32x3(this->values[0][n / 8], a_fragment, b_fragment);
    }
  }

  /// No conversion is needed: `accumulate_mma` takes an fp32 accumulator as operand A.
  const Accumulator<M, N>& to_fragment_a() const { return *this; }
};

}  // namespace kiln
