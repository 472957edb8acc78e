// Common code of the mma.sync attention kernels (sm_80 and later): operand types, tile loads and stores, causal mask.
#pragma once

#include "attention/qkv_layout.cuh"
#include "common/mma_tf32x3.cuh"

namespace kiln {

/// Selects bf16 MMA or, for float, 3xTF32.
template <class T>
struct MmaTraits {
  template <int M>
  using HeadOperandA = FragmentA<M, HEAD_DIM>;
  template <int M, int N>
  using MmaAccumulator = Accumulator<M, N>;
};

template <>
struct MmaTraits<float> {
  template <int M>
  using HeadOperandA = Fp32SmemOperandA<HEAD_DIM>;
  template <int M, int N>
  using MmaAccumulator = Tf32x3Accumulator<M, N>;
};

template <int M>
using HeadOperandA = MmaTraits<Element>::HeadOperandA<M>;
template <int M, int N>
using MmaAccumulator = MmaTraits<Element>::MmaAccumulator<M, N>;

using HeadSmemRow = SmemRow<HEAD_DIM, Element>;
constexpr int kVectorSize = 16 / sizeof(Element);
constexpr int kVectorsPerRow = HEAD_DIM / kVectorSize;

/// A warp has enough registers for more than 16 rows only in bf16 with HEAD_DIM <= 64.
constexpr bool kIsBf16SmallHeadDim = HEAD_DIM <= 64 && sizeof(Element) == 2;

// Longer rows use smaller tiles and fewer warps, so that a block fits in the shared memory of an sm_86 GPU.
constexpr int kBackwardTileRows = kVectorsPerRow <= 8 ? 64 : kVectorsPerRow <= 16 ? 32 : 16;
constexpr int kMaxWarps = kVectorsPerRow <= 16 ? 8 : 2;

/// Second argument of __launch_bounds__. If it is 0 (unspecified), ptxas spills registers in the fp32 kernels to fit
/// one more block per SM.
constexpr int kMinBlocksPerSm = sizeof(Element) == 4 ? 1 : 0;

/// Issues block-wide cp.async loads of positions [first_position, first_position + kRows) of one head. Positions at or
/// beyond SEQ_LEN are zero-filled.
template <int kThreads, int kStride, int kRows>
__forceinline__ void load_tile_async(HeadSmemRow (&tile)[kRows], const Element* head_base, int first_position) {
#pragma unroll(kVectorsPerRow <= 16 ? 32 : 1)  // for the largest rows, unrolling needs too many address registers
  for (int base = 0; base < kRows * kVectorsPerRow; base += kThreads) {
    const u32 vector_index = base + threadIdx.x;
    if (kRows * kVectorsPerRow % kThreads != 0 && vector_index >= kRows * kVectorsPerRow) break;
    // If kThreadsCoverFullRows, each iteration's row is the first iteration's row plus a compile-time constant.
    constexpr bool kThreadsCoverFullRows = kThreads % kVectorsPerRow == 0;
    const int row =
        kThreadsCoverFullRows ? base / kVectorsPerRow + threadIdx.x / kVectorsPerRow : vector_index / kVectorsPerRow;
    const int column = (kThreadsCoverFullRows ? threadIdx.x : vector_index) % kVectorsPerRow * kVectorSize;
    const bool in_bounds = SEQ_LEN % kRows == 0 || first_position + row < SEQ_LEN;
    cp_async<16>(&tile[row].values[column],
                 head_base + static_cast<i64>(in_bounds ? first_position + row : 0) * kStride + column, in_bounds);
  }
}

/// Stores a warp's accumulator to global memory through the warp's `staging` rows, to use 16-byte stores.
template <int kStride, int kRows>
__forceinline__ void store_warp_tile(Element* head_base, int first_position, Accumulator<kRows, HEAD_DIM>& accum,
                                     HeadSmemRow* staging) {
  __syncwarp();  // every lane has finished reading the previous contents of `staging`
  accum.store_to_smem(staging);
  __syncwarp();  // each lane reads values that other lanes wrote
#pragma unroll
  for (int base = 0; base < kRows * kVectorsPerRow; base += 32) {
    const int row = (base + get_lane_id()) / kVectorsPerRow;
    const int column = (base + get_lane_id()) % kVectorsPerRow * kVectorSize;
    if (first_position + row < SEQ_LEN) {
      *reinterpret_cast<uint4*>(head_base + static_cast<i64>(first_position + row) * kStride + column) =
          *reinterpret_cast<const uint4*>(&staging[row].values[column]);
    }
  }
}

/// Double-buffered K and V tiles: one stage is consumed while the other is loaded.
template <int kBlockN>
struct KvStages {
  HeadSmemRow keys[2][kBlockN];
  HeadSmemRow values[2][kBlockN];

  template <int kThreads, class Block>
  __forceinline__ void load_async(int n_block, const Element* qkv, const Block& block) {
    load_tile_async<kThreads, kQkvStride>(keys[n_block % 2], qkv + block.get_k_offset(), n_block * kBlockN);
    load_tile_async<kThreads, kQkvStride>(values[n_block % 2], qkv + block.get_v_offset(), n_block * kBlockN);
  }
};

/// Sets scores to -infinity where key > query. Rows are queries and columns are keys.
template <int kBlockM, int kBlockN>
__forceinline__ void apply_causal_mask(Accumulator<kBlockM, kBlockN>& scores, int first_query, int first_key) {
  if (first_key + kBlockN - 1 <= first_query) return;
  scores.for_each([&](float& score, int r, int c) {
    if (first_key + scores.get_column(c) > first_query + scores.get_row(r)) score = -kInfinity;
  });
}

}  // namespace kiln
