// Persistent, warp-specialized GEMM for sm_90 with a ping-pong schedule, like CUTLASS's
// KernelTmaWarpSpecializedPingpong.
// Two consumer warpgroups compute alternate output tiles, so that one's epilogue overlaps the other's mainloop:
//
//   producer      TMA loads of A and B into a pipeline of kStages stages
//   warpgroup 0   mainloop, tile 0 | epilogue, tile 0 | mainloop, tile 2 | ...
//   warpgroup 1                    | mainloop, tile 1 | epilogue, tile 1 | ...
//
// A is [GEMM_M, GEMM_K], K-major; kBLayout gives the layout of B. An output tile is kGemmTileM x kGemmTileN, and a
// stage holds 128 bytes of K (64 bf16 or 128 FP8 elements). If FP8_FORMAT is nonzero, A and the output use that format
// and B uses e4m3.
//
// Each consumer warp constructs one Epilogue, which provides:
//   SharedStorage               shared memory for all 8 consumer warps
//   init_barriers(smem)         static; called by one thread at kernel start
//   prefetch_inputs(tile)       called before the mainloop, to issue the loads that the epilogue needs
//   process_tile(tile, accum)   called after the mainloop
//   finalize_stores()           called after the last tile
#pragma once

#include "abi/tensor_map.h"
#include "common/sm90/tma_store.cuh"
#include "common/sm90/wgmma.cuh"
#include "gemm/tile_scheduler.cuh"

namespace kiln {

constexpr int kGemmThreads = 3 * 128;
constexpr int kSubtilesN = kGemmTileN / kTileDim;

/// A warp's accumulators for one output tile: 16 rows in each of the tile's two 64-row halves.
using HalfTileAccumulator = Accumulator<kWarpTileRows, kGemmTileN>;
using TileAccumulator = HalfTileAccumulator[2];

/// Origin of the 64x64 subtile at (`half`, `subtile`) within `tile`.
inline TileCoord get_subtile_coord(const GemmWorkTile& tile, int half, int subtile) {
  return {tile.row + half * kTileDim, tile.column + subtile * kTileDim};
}

/// The factor that dequantizes the accumulators of an FP8 GEMM; 1 for bf16.
inline float get_dequant_scale(const GemmOperands& operands) {
  return FP8_FORMAT ? operands.a_scale->scale_inv * operands.b_scale->scale_inv : 1;
}

template <BLayout kBLayout, class Epilogue>
class PingpongGemm {
  struct Stage {
    SmemTile64x64 a[2], b[kSubtilesN];
  };
  static constexpr int kStages = (kMaxSmemBytes - 1024 - sizeof(typename Epilogue::SharedStorage)) / sizeof(Stage);
  static constexpr int kTileCountK = ceil_div(GEMM_K, FP8_FORMAT ? 2 * kTileDim : kTileDim);

  struct SharedStorage {
    Stage stages[kStages];
    typename Epilogue::SharedStorage epilogue;
    TmaPipeline<kStages> pipeline;
    MBarrier order_barriers[2];
  };

 public:
  static constexpr LaunchConfig kLaunchConfig{.block_count = kClusterCount * kClusterSize,
                                              .threads_per_block = kGemmThreads,
                                              .smem_bytes = sizeof(SharedStorage),
                                              .use_pdl = true};

  template <class Args>
  static __forceinline__ void run(const Args& args) {
    auto& smem = get_dynamic_smem<SharedStorage>();
    if (threadIdx.x == 0) {
      smem.pipeline.init(4 * kClusterSize);
      for (MBarrier& order_barrier : smem.order_barriers) order_barrier.init(4);
      Epilogue::init_barriers(smem.epilogue);
      fence_barrier_init();
    }
    sync_cluster();  // the mbarriers of every block in the cluster are initialized before any remote access
    pdl_wait_and_launch_dependents();
    run_warp_specialized<2>([&] { run_producer(smem, args.operands); },
                            [&](int warpgroup, int warp) {
                              run_consumer(smem, warpgroup, Epilogue(args, smem.epilogue, warpgroup, warp));
                            });
  }

 private:
  /// Static persistent schedule: the index of the cluster tile that this block computes in `work_iteration`.
  static u32 get_tile_index(u32 work_iteration) { return blockIdx.x / kClusterSize + work_iteration * kClusterCount; }

  static __forceinline__ void run_producer(SharedStorage& smem, const GemmOperands& operands) {
    u32 load_index = 0;
    for (u32 work_iteration = 0; get_tile_index(work_iteration) < kClusterTileCount; ++work_iteration) {
      const GemmWorkTile tile(get_tile_index(work_iteration));
#pragma unroll 1
      for (int k = 0; k < kTileCountK * kTileDim; k += kTileDim, ++load_index) {
        Stage& stage = smem.stages[load_index % kStages];
        smem.pipeline.producer_acquire(load_index);
        MBarrier& full_barrier = smem.pipeline.producer_expect_tx(load_index, sizeof(Stage));
#pragma unroll
        for (int half = 0; half < 2; ++half)
          stage.a[half].tma_load(operands.a, {tile.row + half * kTileDim, k}, full_barrier);
          // The two blocks of a cluster use the same B tile. They load alternate subtiles and multicast them.
#pragma unroll
        for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
          const int column = tile.column + subtile * kTileDim;
          const TileCoord b_coord = kBLayout == BLayout::k_major ? TileCoord{column, k} : TileCoord{k, column};
          if constexpr (kClusterSize == 1) {
            stage.b[subtile].tma_load(operands.b, b_coord, full_barrier);
          } else if ((load_index + subtile) % 2 == blockIdx.x % 2) {
            stage.b[subtile].tma_load_multicast(operands.b, b_coord, full_barrier);
          }
        }
      }
    }
    // Producer tail: the peer block's consumers arrive at this block's empty barriers, so this block must not exit
    // before their last release.
    for (int stage = 0; kClusterSize > 1 && stage < kStages; ++stage)
      smem.pipeline.producer_acquire(load_index + stage);
  }

  static __forceinline__ void run_consumer(SharedStorage& smem, int warpgroup, Epilogue epilogue) {
    for (u32 work_iteration = warpgroup; get_tile_index(work_iteration) < kClusterTileCount; work_iteration += 2) {
      const GemmWorkTile tile(get_tile_index(work_iteration));
      TileAccumulator accum;
      epilogue.prefetch_inputs(tile);
      // The order barrier lets one warpgroup at a time run its mainloop. It also keeps a warpgroup from waiting on a
      // full barrier more than one phase ahead, where the parity test would be wrong.
      smem.order_barriers[warpgroup].wait((work_iteration + 1) / 2 - 1);
      const u32 first_load_index = work_iteration * kTileCountK;
      // Mainloop over K tiles.
#pragma unroll 1
      for (u32 load_index = first_load_index; load_index < first_load_index + kTileCountK; ++load_index) {
        const Stage& stage = smem.stages[load_index % kStages];
        smem.pipeline.consumer_wait(load_index);
        warpgroup_arrive(accum[0], accum[1]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if constexpr (FP8_FORMAT) {
            issue_wgmma_fp8<kFp8Format>(accum[half], stage.a[half], stage.b);
          } else {
            issue_wgmma<kBLayout>(accum[half], stage.a[half], stage.b);
          }
        }
        warpgroup_commit_batch();
        warpgroup_wait<1>();  // the previous K tile's wgmmas have finished reading their stage
        if (load_index > first_load_index) smem.pipeline.template consumer_release<kClusterSize>(load_index - 1);
      }
      // Let the other warpgroup start its mainloop, wait for the last wgmmas, and run the epilogue.
      if (get_lane_id() == 0) smem.order_barriers[1 - warpgroup].arrive();
      warpgroup_wait<0>(accum[0], accum[1]);
      smem.pipeline.template consumer_release<kClusterSize>(first_load_index + kTileCountK - 1);
      epilogue.process_tile(tile, accum);
    }
    epilogue.finalize_stores();
  }
};

/// Base class of epilogues: gives each consumer warpgroup a TmaStorePipeline and its staging buffers.
template <class StorePipeline>
struct StoreEpilogue : StorePipeline {
  struct SharedStorage {
    typename StorePipeline::SharedStorage store_stages[2];
  };

  StoreEpilogue(SharedStorage& smem, const OutputTensorMaps& output_maps, int warpgroup, int warp,
                float dequant_scale = 1)
      : StorePipeline(smem.store_stages[warpgroup], output_maps, warpgroup, warp, dequant_scale) {}

  static void init_barriers(SharedStorage& /*shared*/) {}
};

}  // namespace kiln
