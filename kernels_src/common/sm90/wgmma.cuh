// Warpgroup-level tensor core GEMM (wgmma) for sm_90a. Each of the 4 warps holds 16 rows of a 64-row accumulator.
// wgmma is asynchronous. The call sequence is warpgroup_arrive, any number of issue_wgmma, warpgroup_commit_batch, and
// warpgroup_wait.
#pragma once

#include "common/sm90/tma.cuh"

namespace kiln {

/// Layout of operand B, which consists of consecutive 64x64 tiles in shared memory.
enum class BLayout {
  k_major,  // [N, 64]: one tile per 64 rows
  n_major,  // [64, N]: one tile per 64 columns
};

/// Compiler fence: marks `accum` as modified, so that no access to its registers is reordered across this point.
template <int N>
__forceinline__ void warpgroup_fence_operand(Accumulator<kWarpTileRows, N>& accum) {
  accum.for_each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

/// wgmma.fence: orders earlier register writes to `accumulators`, and to any A fragment, before subsequent wgmmas.
template <class... Accumulators>
__forceinline__ void warpgroup_arrive(Accumulators&... accumulators) {
  (warpgroup_fence_operand(accumulators), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

inline void warpgroup_commit_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most kMaxPending committed batches are pending. Pass the `accumulators` that are complete by then.
template <int kMaxPending, class... Accumulators>
__forceinline__ void warpgroup_wait(Accumulators&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kMaxPending) : "memory");
  (warpgroup_fence_operand(accumulators), ...);
}

namespace wgmma {

/// Builds the wgmma matrix descriptor of the operand at `byte_offset` in `tile`. It encodes the start address, the
/// leading dimension offset (between tiles) and the stride offset (between groups of 8 rows), all in units of 16 bytes,
/// and the 128-byte swizzle mode.
inline u64 make_smem_descriptor(const SmemTile64x64* tile, u32 byte_offset) {
  const u32 low_word =
      (cast_smem_ptr_to_uint(tile) % (1 << 18) >> 4) + (byte_offset >> 4) + (sizeof(SmemTile64x64) >> 4 << 16);
  return low_word | u64{1024 >> 4} << 32 | u64{1} << 62;
}

// Inline PTX does not accept arrays, so the N / 2 accumulator registers are listed explicitly for each N.
#define KILN_ACCUM_PLACEHOLDERS_64                                       \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KILN_ACCUM_PLACEHOLDERS_128                                                  \
  KILN_ACCUM_PLACEHOLDERS_64                                                         \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KILN_ACCUM_PLACEHOLDERS_192                                                  \
  KILN_ACCUM_PLACEHOLDERS_128                                                        \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define KILN_ACCUM_X4(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define KILN_ACCUM_X16(n) KILN_ACCUM_X4(n), KILN_ACCUM_X4((n) + 1), KILN_ACCUM_X4((n) + 2), KILN_ACCUM_X4((n) + 3)
#define KILN_ACCUM_OPERANDS_64 KILN_ACCUM_X16(0), KILN_ACCUM_X16(4)
#define KILN_ACCUM_OPERANDS_128 KILN_ACCUM_OPERANDS_64, KILN_ACCUM_X16(8), KILN_ACCUM_X16(12)
#define KILN_ACCUM_OPERANDS_192 KILN_ACCUM_OPERANDS_128, KILN_ACCUM_X16(16), KILN_ACCUM_X16(20)

/// Defines D [64, N] = A [64, 16] * B [16, N] (+ D if kAccumulate), with A as a descriptor or as a register fragment.
/// I0 to I6 are the asm operand numbers of the inputs.
#define KILN_DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                                  \
  template <bool kAccumulate, BLayout kBLayout>                                                           \
  __forceinline__ void mma_async_bf16(float(&d)[(N) / 8][4], u64 a, u64 b) {                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" KILN_ACCUM_PLACEHOLDERS_##N \
                 "}, %" #I0 ", %" #I1 ", %" #I2 ", 1, 1, 0, %" #I3 ";"                                    \
                 : KILN_ACCUM_OPERANDS_##N                                                                \
                 : "l"(a), "l"(b), "n"(int{kAccumulate}), "n"(int{kBLayout == BLayout::n_major}));        \
  }                                                                                                       \
  template <bool kAccumulate, BLayout kBLayout>                                                           \
  __forceinline__ void mma_async_bf16(float(&d)[(N) / 8][4], const u32(&a)[4], u64 b) {                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" KILN_ACCUM_PLACEHOLDERS_##N \
                 "}, {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", %" #I5 ", 1, 1, %" #I6 ";"       \
                 : KILN_ACCUM_OPERANDS_##N                                                                \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAccumulate}),             \
                   "n"(int{kBLayout == BLayout::n_major}));                                               \
  }

/// Defines D [64, N] += A [64, 32] * B [32, N], with A in FORMAT and B in e4m3.
#define KILN_DEFINE_WGMMA_FP8(N, FORMAT, I0, I1)                                                                 \
  __forceinline__ void mma_async_##FORMAT(float(&d)[(N) / 8][4], u64 a, u64 b) {                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32." #FORMAT ".e4m3 {" KILN_ACCUM_PLACEHOLDERS_##N \
                 "}, %" #I0 ", %" #I1 ", 1, 1, 1;"                                                               \
                 : KILN_ACCUM_OPERANDS_##N                                                                       \
                 : "l"(a), "l"(b));                                                                              \
  }

KILN_DEFINE_WGMMA_FP8(64, e4m3, 32, 33)
KILN_DEFINE_WGMMA_FP8(64, e5m2, 32, 33)
KILN_DEFINE_WGMMA_FP8(128, e4m3, 64, 65)
KILN_DEFINE_WGMMA_FP8(128, e5m2, 64, 65)
KILN_DEFINE_WGMMA_FP8(192, e4m3, 96, 97)
KILN_DEFINE_WGMMA_FP8(192, e5m2, 96, 97)
KILN_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
KILN_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
KILN_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)

inline u64 get_operand_a(const SmemTile64x64& a, int k) { return make_smem_descriptor(&a, 32 * k); }
inline const auto& get_operand_a(const Bf16Fragment& a, int k) { return a.registers[0][k]; }

}  // namespace wgmma

/// accum [64, N] = A [64, 64] * B (+ accum if kAccumulate). `a` is an SmemTile64x64 or each warp's Bf16Fragment.
template <BLayout kBLayout, bool kAccumulate = true, int N, class OperandA>
__forceinline__ void issue_wgmma(Accumulator<kWarpTileRows, N>& accum, const OperandA& a, const SmemTile64x64* b) {
  constexpr u32 kKStepBytes = kBLayout == BLayout::k_major ? 32 : 16 * 128;  // 16 columns or 16 rows
  wgmma::mma_async_bf16<kAccumulate, kBLayout>(accum.values[0], wgmma::get_operand_a(a, 0),
                                               wgmma::make_smem_descriptor(b, 0));
#pragma unroll
  for (int k = 1; k < 4; ++k) {
    wgmma::mma_async_bf16<true, kBLayout>(accum.values[0], wgmma::get_operand_a(a, k),
                                          wgmma::make_smem_descriptor(b, k * kKStepBytes));
  }
}

/// accum [64, N] += A [64, 128] * B for FP8 tiles: A in kFormat, and B K-major in e4m3.
template <Fp8Format kFormat, int N>
__forceinline__ void issue_wgmma_fp8(Accumulator<kWarpTileRows, N>& accum, const SmemTile64x64& a,
                                     const SmemTile64x64* b) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if constexpr (kFormat == Fp8Format::e4m3) {
      wgmma::mma_async_e4m3(accum.values[0], wgmma::get_operand_a(a, k), wgmma::make_smem_descriptor(b, 32 * k));
    } else {
      wgmma::mma_async_e5m2(accum.values[0], wgmma::get_operand_a(a, k), wgmma::make_smem_descriptor(b, 32 * k));
    }
  }
}

}  // namespace kiln
