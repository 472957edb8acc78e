// Epilogue store for one warpgroup: stages 64x64 output tiles in shared memory and writes them to global memory with
// TMA. For bf16, each warp stores its own 16x64 tile and needs no cross-warp synchronization. The FP8 tiles are 64x64
// and written by all 4 warps, so they need a warpgroup barrier.
#pragma once

#include "common/fp8.cuh"
#include "common/sm90/tma.cuh"

namespace kiln {

/// A 64x64 FP8 tile with the 64-byte swizzle: 16-byte vector v of row r is stored at index v ^ (r / 2 % 4).
struct alignas(1024) SmemTileFp8 {
  u8 bytes[kTileDim][kTileDim];

  u8* get_swizzled_pointer(int row, int vector_index) { return &bytes[row][(vector_index ^ (row / 2 % 4)) * 16]; }
};

/// Stores the output in bf16 if kStoreBf16, and in FP8 (row-major and transposed) if FP8_FORMAT is nonzero. kHasAux
/// adds an auxiliary bf16 output, stored with evict_first because it is not read until the backward pass.
/// For each tile, call `acquire_stage`, `write_fragment` and `issue_store`. The kStoreStages staging buffers are used
/// round-robin, so that a store overlaps the computation of the following tiles.
template <int kStoreStages, bool kStoreBf16, bool kHasAux = false>
class TmaStorePipeline {
  static constexpr int kWarpTileCount = 4 * (int{kStoreBf16} + int{kHasAux});

  struct alignas(1024) StoreStage {
    u8 bytes[kWarpTileCount * sizeof(SmemTile16x64) + (FP8_FORMAT ? 2 : 0) * sizeof(SmemTileFp8)];

    SmemTile16x64& get_warp_tile(int index) { return reinterpret_cast<SmemTile16x64*>(bytes)[index]; }
    SmemTileFp8& get_fp8_tile(int index) {
      return reinterpret_cast<SmemTileFp8*>(&get_warp_tile(kWarpTileCount))[index];
    }
  };

 public:
  using SharedStorage = StoreStage[kStoreStages];  // per warpgroup

  /// The FP8 output is `dequant_scale` times the stored values; the bf16 output is not scaled.
  TmaStorePipeline(SharedStorage& smem, const OutputTensorMaps& output_maps, int warpgroup, int warp,
                   float dequant_scale = 1)
      : stages_(smem),
        output_maps_(output_maps),
        warpgroup_(warpgroup),
        warp_(warp),
        quantizer_(output_maps.scale, dequant_scale) {}

  void acquire_stage() {
    tma_store_wait<kStoreStages - 1>();
    sync_writers();  // no TMA store, issued by any thread, still reads the stage
  }

  __forceinline__ void write_fragment(AccumFragment& fragment) {
    if constexpr (kStoreBf16) get_current_stage().get_warp_tile(warp_).store_fragment(fragment.to_fragment_a());
    if constexpr (FP8_FORMAT) write_fragment_fp8(fragment);
  }

  __forceinline__ void write_aux(AccumFragment& fragment) {
    get_current_stage().get_warp_tile(kWarpTileCount - 4 + warp_).store_fragment(fragment.to_fragment_a());
  }

  /// Issues the TMA stores of the current stage. `coord` is the origin of the warpgroup's 64x64 tile.
  __forceinline__ void issue_store(TileCoord coord, const TensorMap16x64* aux_map = nullptr) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    sync_writers();  // every writer has executed the proxy fence, so its writes are visible to TMA
    if (elect_one_sync()) {
      const TileCoord warp_coord{coord.row + warp_ * kWarpTileRows, coord.column, coord.batch};
      if constexpr (kStoreBf16)
        tma_store(&get_current_stage().get_warp_tile(warp_), &output_maps_.bf16_map, warp_coord);
      if constexpr (kHasAux)
        tma_store(&get_current_stage().get_warp_tile(kWarpTileCount - 4 + warp_), aux_map, warp_coord,
                  CacheHint::evict_first);
      if (FP8_FORMAT && warp_ == 0) tma_store(&get_current_stage().get_fp8_tile(0), &output_maps_.fp8_map, coord);
      if (FP8_FORMAT && warp_ == 1)
        tma_store(&get_current_stage().get_fp8_tile(1), &output_maps_.fp8_transposed_map,
                  {coord.column, coord.row, coord.batch});
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
    ++store_count_;
  }

  __forceinline__ void store_fragment(AccumFragment& fragment, TileCoord coord) {
    acquire_stage();
    write_fragment(fragment);
    issue_store(coord);
  }

  /// Publishes the FP8 amax and waits for pending stores. A block must not exit while TMA reads its shared memory.
  /// Pass the constructor's `dequant_scale`, by which the amax is multiplied.
  void finalize_stores(float dequant_scale = 1) {
    if constexpr (FP8_FORMAT) quantizer_.publish_amax(output_maps_.scale, dequant_scale);
    tma_store_wait<0>();
  }

 private:
  /// Waits until at most kMaxPending of this thread's committed store groups are still reading shared memory.
  template <int kMaxPending>
  static void tma_store_wait() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kMaxPending) : "memory");
  }

  static void tma_store(const void* source, const void* tensor_map, TileCoord coord,
                        CacheHint cache_hint = CacheHint::evict_normal) {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(
            tensor_map),
        "r"(coord.column), "r"(coord.row), "r"(coord.batch), "r"(cast_smem_ptr_to_uint(source)),
        "l"(static_cast<u64>(cache_hint))
        : "memory");
  }

  void sync_writers() const { FP8_FORMAT ? sync_warpgroup(warpgroup_) : __syncwarp(); }
  StoreStage& get_current_stage() const { return stages_[store_count_ % kStoreStages]; }

  /// stmatrix operates on 16-bit elements. Packing a thread's two rows of one column into each element lets it
  /// transpose bytes, and produces both copies in the interleaved order of abi/fp8.h without shuffles.
  __forceinline__ void write_fragment_fp8(AccumFragment& fragment) {
    const int lane = get_lane_id_volatile();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 column_words[4], row_words[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int c = 8 * half + 2 * n;
        column_words[n] = quantizer_(fragment(0, c), fragment(1, c), fragment(0, c + 1), fragment(1, c + 1));
      }
#pragma unroll
      for (int n = 0; n < 4; ++n)
        row_words[n] = __byte_perm(column_words[n / 2 * 2], column_words[n / 2 * 2 + 1], n % 2 == 0 ? 0x6240 : 0x7351);
      stmatrix_x4<false>(get_current_stage().get_fp8_tile(0).get_swizzled_pointer(warp_ * kWarpTileRows + lane % 16,
                                                                                  2 * half + lane / 16),
                         row_words);
      stmatrix_x4<true>(get_current_stage().get_fp8_tile(1).get_swizzled_pointer(32 * half + lane, warp_),
                        column_words);
    }
  }

  StoreStage* stages_;
  const OutputTensorMaps& output_maps_;
  int warpgroup_, warp_;
  Fp8Quantizer quantizer_;
  u32 store_count_ = 0;
};

/// Sums each column over the warp's 16 rows and returns the sums of columns 2 * lane and 2 * lane + 1. This is a
/// butterfly reduce-scatter: in each step a lane keeps half of its columns and sends the other half to its partner.
__forceinline__ FloatVector<2> compute_column_sums(AccumFragment& fragment) {
  FloatVector<AccumFragment::kColumnsPerThread> sums;
#pragma unroll
  for (int c = 0; c < AccumFragment::kColumnsPerThread; ++c) sums[c] = fragment(0, c) + fragment(1, c);
#pragma unroll
  for (int step = 0; step < 3; ++step) {
    const int half_count = 8 >> step;
    const bool keeps_upper_half = (get_lane_id() & 2 * half_count) != 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if (c >= half_count) continue;
      const float low = sums[c];
      const float high = sums[c + half_count];
      sums[c] =
          (keeps_upper_half ? high : low) + __shfl_xor_sync(0xffffffffU, keeps_upper_half ? low : high, 2 * half_count);
    }
  }
  return {sums[0], sums[1]};
}

}  // namespace kiln
