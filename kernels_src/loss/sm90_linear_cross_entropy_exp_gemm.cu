// LM head GEMM with an exponential epilogue; the second kernel of sm90_linear_cross_entropy.cuh, which lists the shapes
// and constants:
//   exp_logits = exp(x W^T - target_logit), with 0 in the target column and in the padding columns
//   partial_sums[row, N tile] = sum of exp_logits over the tile's columns
//
// The mainloop is PingpongGemm (gemm/sm90_gemm.cuh), with both operands K-major.
#include "abi/loss.h"
#include "gemm/sm90_gemm.cuh"
#include "loss/sm90_linear_cross_entropy.cuh"

using namespace kiln;

constexpr int kStoreStages = 3;  // tune: 1 2 3

struct ExpEpilogue : StoreEpilogue<TmaStorePipeline<kStoreStages, true>> {
  const Sm90LinearCrossEntropyArgs& args;
  int warp;
  float target_logits[2][2];  // indexed by tile half and thread-local row
  i32 targets[2][2];

  ExpEpilogue(const Sm90LinearCrossEntropyArgs& args, SharedStorage& smem, int warpgroup, int warp)
      : StoreEpilogue(smem, args.exp_logits_maps, warpgroup, warp), args(args), warp(warp) {}

  int get_row(const GemmWorkTile& tile, int half, int r) const {
    return get_subtile_coord(tile, half, 0).row + warp * kWarpTileRows + HalfTileAccumulator::get_row(r);
  }

  __forceinline__ void prefetch_inputs(const GemmWorkTile& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = minimum(get_row(tile, i / 2, i % 2), GEMM_M - 1);
      target_logits[i / 2][i % 2] = args.target_logits[row];
      targets[i / 2][i % 2] = args.targets[row];
    }
  }

  /// Sets the target and padding logits to -infinity. With a realistic VOCAB_SIZE, most tiles take the early return.
  __forceinline__ void mask_logits(HalfTileAccumulator& logits, int first_column, const i32 (&row_targets)[2]) const {
    const int thread_column = first_column + HalfTileAccumulator::get_column(0);
    const auto may_contain = [&](i32 target) { return static_cast<u32>(target - thread_column) < kGemmTileN; };
    if (!may_contain(row_targets[0]) && !may_contain(row_targets[1]) && first_column + kGemmTileN <= VOCAB_SIZE) return;
    logits.for_each([&](float& logit, int r, int c) {
      const int offset = HalfTileAccumulator::get_column(c) - HalfTileAccumulator::get_column(0);
      if (offset == row_targets[r] - thread_column || offset >= VOCAB_SIZE - thread_column) logit = -kInfinity;
    });
  }

  __forceinline__ void process_tile(const GemmWorkTile& tile, TileAccumulator& accum) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Apply the soft cap and the mask.
      accum[half].for_each([&](float& logit, int, int) { logit = apply_soft_cap(args, logit); });
      mask_logits(accum[half], tile.column, targets[half]);
      // Exponentiate and store each 64-column subtile.
      FloatVector<2> row_sums;
#pragma unroll
      for (int subtile = 0; subtile < kSubtilesN; ++subtile) {
        AccumFragment fragment = get_fragment(accum[half], subtile);
        fragment.for_each([&](float& value, int r, int) {
          const float exp_logit = fast_exp2(fmaf(value, kLog2E, -target_logits[half][r] * kLog2E));
          row_sums[r] += exp_logit;
          value = exp_logit * compute_soft_cap_derivative(args, value);
        });
        if constexpr (COMPUTE_GRADIENT) store_fragment(fragment, get_subtile_coord(tile, half, subtile));
      }
      // Reduce the row sums across each quad and store them.
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float sum = warp_reduce<4>(row_sums[r]);
        const i64 row = get_row(tile, half, r);
        if (get_lane_id() % 4 == 0 && row < GEMM_M)
          args.partial_sums[row * kTileCountN + tile.column / kGemmTileN] = sum;
      }
    }
  }
};

using Kernel = PingpongGemm<BLayout::k_major, ExpEpilogue>;

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kGemmThreads, 1)
    sm90_linear_cross_entropy_exp_gemm(const __grid_constant__ Sm90LinearCrossEntropyArgs args) {
  Kernel::run(args);
}
