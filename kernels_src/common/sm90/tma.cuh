// Swizzled shared memory tiles, their register fragments, and TMA loads (sm_90). A single thread issues each TMA load.
#pragma once

#include "abi/tensor_map.h"
#include "common/sm90/pipeline.cuh"

namespace kiln {

constexpr int kMaxSmemBytes = 227 * 1024;

/// L2 eviction policy of a TMA operation, in the encoding that `createpolicy` produces.
enum class CacheHint : u64 { evict_normal = 0x1000000000000000, evict_first = 0x12F0000000000000 };

/// Coordinates, in elements, of a tile's origin in a [batch, rows, columns] tensor.
struct TileCoord {
  int row, column, batch = 0;
};

/// A warp's 16x64 register fragment: as fp32 accumulators, and in bf16 with the layout of operand A.
using AccumFragment = Accumulator<kWarpTileRows, kTileDim>;
using Bf16Fragment = FragmentA<kWarpTileRows, kTileDim>;

/// Returns columns [64 * subtile, 64 * subtile + 64) of `accum`.
template <int N>
__forceinline__ AccumFragment get_fragment(Accumulator<kWarpTileRows, N>& accum, int subtile) {
  AccumFragment fragment;
  fragment.for_each(
      [&](float& value, int r, int c) { value = accum(r, subtile * AccumFragment::kColumnsPerThread + c); });
  return fragment;
}

/// Returns the element at thread-local indices (r, c), which are numbered as in AccumFragment.
inline float get_element(const Bf16Fragment& fragment, int r, int c) {
  const u32 packed = fragment.registers[0][c / 4][c / 2 % 2 * 2 + r];
  return __uint_as_float(c % 2 == 0 ? packed << 16 : packed & 0xffff0000U);
}

/// Reads %laneid with volatile asm, so that the compiler cannot treat it as loop-invariant. Otherwise it hoists every
/// swizzled address out of the mainloop, which exceeds the register budget.
inline int get_lane_id_volatile() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}

/// Stores four 8x8 matrices to shared memory; the inverse of ldmatrix_x4.
template <bool kTranspose>
inline void stmatrix_x4(void* row_address, const u32 (&fragment)[4]) {
  if constexpr (kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     cast_smem_ptr_to_uint(row_address)),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  } else {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(cast_smem_ptr_to_uint(row_address)),
        "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
        : "memory");
  }
}

/// A [kRows, 64] bf16 tile with the 128-byte swizzle: 16-byte vector v of row r is stored at index v ^ (r % 8), which
/// makes column accesses free of bank conflicts.
template <int kRows>
struct alignas(1024) SmemTile {
  bf16 values[kRows][kTileDim];

  bf16* get_swizzled_pointer(int row, int vector_index) { return &values[row][(vector_index ^ (row % 8)) * 8]; }

  /// Issues a TMA load of the tile at `coord`, which signals `full_barrier` on completion.
  void tma_load(const TensorMap<kRows, 128>& tensor_map, TileCoord coord, MBarrier& full_barrier,
                CacheHint cache_hint = CacheHint::evict_normal) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(cast_smem_ptr_to_uint(this)),
        "l"(&tensor_map), "r"(coord.column), "r"(coord.row), "r"(coord.batch),
        "r"(cast_smem_ptr_to_uint(&full_barrier)), "l"(static_cast<u64>(cache_hint))
        : "memory");
  }

  /// Issues one TMA load that fills this tile, and signals `full_barrier`, in both blocks of a 2-block cluster.
  void tma_load_multicast(const TensorMap<kRows, 128>& tensor_map, TileCoord coord, MBarrier& full_barrier) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(cast_smem_ptr_to_uint(this)),
        "l"(&tensor_map), "r"(coord.column), "r"(coord.row), "r"(coord.batch),
        "r"(cast_smem_ptr_to_uint(&full_barrier)), "h"(u16{3})
        : "memory");
  }

  /// Loads rows [first_row, first_row + 16) into the calling warp's registers.
  __forceinline__ Bf16Fragment load_fragment(int first_row = 0) {
    const int lane = get_lane_id_volatile();
    Bf16Fragment fragment;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      ldmatrix_x4<false>(fragment.registers[0][k],
                         get_swizzled_pointer(lane % 16, 2 * k + lane / 16) + first_row * kTileDim);
    }
    return fragment;
  }

  /// Stores the calling warp's fragment to rows 0 to 15.
  __forceinline__ void store_fragment(const Bf16Fragment& fragment) {
    const int lane = get_lane_id_volatile();
#pragma unroll
    for (int k = 0; k < 4; ++k)
      stmatrix_x4<false>(get_swizzled_pointer(lane % 16, 2 * k + lane / 16), fragment.registers[0][k]);
  }
};

using SmemTile64x64 = SmemTile<kTileDim>;
using SmemTile16x64 = SmemTile<kWarpTileRows>;

/// Bulk copy from global to shared memory without a tensor map. `byte_count` must be a multiple of 16.
inline void cp_async_bulk(void* destination, const void* source, u32 byte_count, MBarrier& full_barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   cast_smem_ptr_to_uint(destination)),
               "l"(source), "r"(byte_count), "r"(cast_smem_ptr_to_uint(&full_barrier))
               : "memory");
}

}  // namespace kiln
