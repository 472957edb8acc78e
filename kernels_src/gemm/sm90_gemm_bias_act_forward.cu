// GEMM with a fused bias and activation epilogue for sm_90; the first GEMM of the MLP:
//   Z = A B^T + bias,   out = activation(Z),   derivative = activation'(Z) (if SAVE_DERIVATIVE)
//
// Shapes (row-major): A [GEMM_M, GEMM_K]; B [GEMM_N, GEMM_K]; bias [GEMM_N]; out and derivative [GEMM_M, GEMM_N].
// All are bf16, except that A, B and out are FP8 if FP8_FORMAT is nonzero.
// Constants: see Sm90GemmBiasActArgs.
//
// The mainloop is PingpongGemm (sm90_gemm.cuh). The epilogue processes one 64x64 subtile at a time.
#include "abi/gemm.h"
#include "gemm/sm90_gemm.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kStoreStages = 2;  // tune: 1 2

struct BiasActEpilogue : StoreEpilogue<TmaStorePipeline<kStoreStages, !FP8_FORMAT, SAVE_DERIVATIVE>> {
  const Sm90GemmBiasActArgs& args;
  float dequant_scale;

  BiasActEpilogue(const Sm90GemmBiasActArgs& args, SharedStorage& smem, int warpgroup, int warp)
      : StoreEpilogue(smem, args.out, warpgroup, warp), args(args), dequant_scale(get_dequant_scale(args.operands)) {}

  void prefetch_inputs(const GemmWorkTile& /*tile*/) {}

  __forceinline__ void process_tile(const GemmWorkTile& tile, TileAccumulator& accum) {
#pragma unroll
    for (int i = 0; i < 2 * kSubtilesN; ++i) {
      const TileCoord coord = get_subtile_coord(tile, i / kSubtilesN, i % kSubtilesN);
      acquire_stage();  // before the arithmetic, so that each result can be stored as soon as it is computed
      // Dequantize, add the bias, and apply the activation.
      AccumFragment fragment = get_fragment(accum[i / kSubtilesN], i % kSubtilesN);
      AccumFragment derivatives;
      fragment.for_each([&](float& value, int r, int c) {
        const int column = coord.column + AccumFragment::get_column(c - c % 2);
        const int clamped_column = GEMM_N % kGemmTileN == 0 ? column : minimum(column, GEMM_N - 2);
        const auto bias = HAS_BIAS ? load_elements<2>(args.bias + clamped_column) : FloatVector<2>{};
        const ActivationResult result = apply_activation(Activation(ACTIVATION), value * dequant_scale + bias[c % 2]);
        value = result.value;
        derivatives(r, c) = result.derivative;
      });
      // Stage the results in shared memory and issue the TMA stores.
      write_fragment(fragment);
      if constexpr (SAVE_DERIVATIVE) write_aux(derivatives);
      issue_store(coord, &args.derivative);
    }
  }
};

using Kernel = PingpongGemm<BLayout::k_major, BiasActEpilogue>;

extern "C" __device__ const LaunchConfig launch_config = Kernel::kLaunchConfig;

extern "C" __global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kGemmThreads, 1)
    sm90_gemm_bias_act_forward(const __grid_constant__ Sm90GemmBiasActArgs args) {
  Kernel::run(args);
}
