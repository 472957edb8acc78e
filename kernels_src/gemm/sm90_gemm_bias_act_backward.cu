// GEMM with a fused activation backward epilogue for sm_90; computes the gradients of the MLP's pre-activation
// and bias:
//   out = (A B) * derivative (elementwise),   d_bias_partials = partial column sums of out (if HAS_BIAS)
//
// Shapes (row-major): A [GEMM_M, GEMM_K]; B [GEMM_K, GEMM_N]; out and derivative [GEMM_M, GEMM_N], all in bf16;
// d_bias_partials [4 * ceil(GEMM_M / kGemmTileM), GEMM_N] in fp32. If FP8_FORMAT is nonzero, A, B and out are FP8 and B
// is [GEMM_N, GEMM_K]. Constants: see Sm90GemmBiasActBackwardArgs.
//
// The mainloop is PingpongGemm (sm90_gemm.cuh). Each warp loads its derivatives with TMA, one half tile at a time.
#include "abi/gemm.h"
#include "gemm/sm90_gemm.cuh"

using namespace kiln;

struct ActBackwardEpilogue : StoreEpilogue<TmaStorePipeline<1, !FP8_FORMAT>> {
  struct SharedStorage : StoreEpilogue::SharedStorage {
    SmemTile16x64 derivatives[2][4][kSubtilesN];  // per warpgroup and warp, for one half tile
    MBarrier full_barriers[2][4];
  };

  const Sm90GemmBiasActBackwardArgs& args;
  SmemTile16x64 (&derivatives)[kSubtilesN];
  MBarrier& full_barrier;
  int warp;

  ActBackwardEpilogue(const Sm90GemmBiasActBackwardArgs& args, SharedStorage& smem, int warpgroup, int warp)
      : StoreEpilogue(smem, args.out, warpgroup, warp, get_dequant_scale(args.operands)),
        args(args),
        derivatives(smem.derivatives[warpgroup][warp]),
        full_barrier(smem.full_barriers[warpgroup][warp]),
        warp(warp) {}

  static void init_barriers(SharedStorage& smem) {
    for (int i = 0; i < 8; ++i) smem.full_barriers[i / 4][i % 4].init(1);
  }

  __forceinline__ void load_derivatives_async(const GemmWorkTile& tile, int half) {
    __syncwarp();  // every lane has finished reading the previous derivatives
    if (!elect_one_sync()) return;
    full_barrier.arrive_and_expect_tx(sizeof(derivatives));
#pragma unroll
    for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
      const TileCoord coord = get_subtile_coord(tile, half, subtile);
      derivatives[subtile].tma_load(args.derivative, {coord.row + warp * kWarpTileRows, coord.column}, full_barrier,
                                    CacheHint::evict_first);
    }
  }

  __forceinline__ void prefetch_inputs(const GemmWorkTile& tile) { load_derivatives_async(tile, 0); }

  __forceinline__ void process_tile(const GemmWorkTile& tile, TileAccumulator& accum) {
    FloatVector<2> d_bias_sums[kSubtilesN];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Multiply by the derivatives. Each tile uses two barrier phases, so `half` is the phase parity.
      full_barrier.wait(half);
      AccumFragment gradients[kSubtilesN];
#pragma unroll
      for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
        const Bf16Fragment derivative_fragment = derivatives[subtile].load_fragment();
        gradients[subtile] = get_fragment(accum[half], subtile);
        gradients[subtile].for_each(
            [&](float& value, int r, int c) { value *= get_element(derivative_fragment, r, c); });
      }
      if (half == 0) load_derivatives_async(tile, 1);
        // Store the half tile and accumulate its column sums.
#pragma unroll
      for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
        store_fragment(gradients[subtile], get_subtile_coord(tile, half, subtile));
        if constexpr (HAS_BIAS) d_bias_sums[subtile] += compute_column_sums(gradients[subtile]);
      }
    }
    // Store this warp's row of partial bias gradients.
    const float dequant_scale = get_dequant_scale(args.operands);
    float* const d_bias_partials = args.d_bias_partials + (i64{tile.row} / kGemmTileM * 4 + warp) * GEMM_N;
#pragma unroll
    for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
      const int column = tile.column + subtile * kTileDim + 2 * get_lane_id();
      if (HAS_BIAS && column < GEMM_N)
        store_elements(d_bias_partials + column, FloatVector<2>{d_bias_sums[subtile][0] * dequant_scale,
                                                                d_bias_sums[subtile][1] * dequant_scale});
    }
  }

  void finalize_stores() { StoreEpilogue::finalize_stores(get_dequant_scale(args.operands)); }
};

using Kernel = PingpongGemm<FP8_FORMAT ? BLayout::k_major : BLayout::n_major, ActBackwardEpilogue>;

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kGemmThreads, 1)
    sm90_gemm_bias_act_backward(const __grid_constant__ Sm90GemmBiasActBackwardArgs args) {
  Kernel::run(args);
}
