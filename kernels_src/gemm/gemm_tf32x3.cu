// fp32 GEMM on tensor cores with 3xTF32 (see common/mma_tf32x3.cuh), for sm_80 and later:
//   out = A * B + bias + C
//
// Shapes (row-major, fp32): A [GEMM_M, GEMM_K], or its transpose if A_TRANSPOSED; B [GEMM_K, GEMM_N], or its transpose
// if B_TRANSPOSED; bias [GEMM_N]; C and out [GEMM_M, GEMM_N]. Row lengths must be multiples of 4.
// Constants: see GemmTf32x3Args.
//
// Each block computes a 128x128 output tile with a kStages-stage cp.async pipeline. If there are too few tiles to fill
// the GPU, the host sets SPLIT_K > 1 and split_k_reduce.cu sums the partial results.
#include "abi/gemm.h"
#include "common/mma_tf32x3.cuh"

using namespace kiln;

constexpr int kWarpTileM = 32;      // tune: 32 64
constexpr int kWarpTileN = 64;      // tune: 32 64
constexpr int kStages = 4;          // tune: 3 4 5
constexpr int kMinBlocksPerSm = 2;  // tune: 1 2
constexpr int kTileK = 16;          // K extent of a pipeline stage
constexpr int kWarpCountN = kTf32TileDim / kWarpTileN;
constexpr int kThreads = 32 * kWarpCountN * (kTf32TileDim / kWarpTileM);
constexpr int kTileCountM = ceil_div(GEMM_M, kTf32TileDim);
constexpr int kTileCountN = ceil_div(GEMM_N, kTf32TileDim);
constexpr int kTileCount = kTileCountM * kTileCountN;
constexpr int kTileCountK = ceil_div(GEMM_K, kTileK);

/// One K tile of operand A or B in shared memory. `mn` is the M index of A or the N index of B. The order of the K
/// dimension is arbitrary, so lane i of a quad reads k = 4i to 4i + 3 of both operands.
template <int kExtentMN, bool kIsKMajor>
struct alignas(16) OperandTile {
  // In the MN-major layout, k = 4i + j is stored in row 4j + i, and 8 elements of padding avoid bank conflicts.
  static constexpr int kSmemStride = kIsKMajor ? kTileK : kTf32TileDim + 8;
  float values[kIsKMajor ? kTf32TileDim : kTileK][kSmemStride];

  /// Issues the cp.async loads of the tile. Elements outside the matrix or with k >= k_end are zero-filled.
  __forceinline__ void load_async(const float* matrix, int mn_begin, int k_begin, int k_end) {
    constexpr int kVectorsPerRow = (kIsKMajor ? kTileK : kTf32TileDim) / 4;
    constexpr i64 kGmemStride = kIsKMajor ? GEMM_K : kExtentMN;
    const int inner_index = threadIdx.x % kVectorsPerRow * 4;
    const int outer_index = threadIdx.x / kVectorsPerRow;
    const int mn = mn_begin + (kIsKMajor ? outer_index : inner_index);
    const int k = k_begin + (kIsKMajor ? inner_index : outer_index);
    const float* const source = matrix + (kIsKMajor ? mn * kGmemStride + k : k * kGmemStride + mn);
    float* const destination = &values[kIsKMajor ? outer_index : outer_index % 4 * 4 + outer_index / 4][inner_index];
#pragma unroll
    for (int outer_offset = 0; outer_offset < (kIsKMajor ? kTf32TileDim : kTileK);
         outer_offset += kThreads / kVectorsPerRow) {
      const bool in_bounds = (kExtentMN % kTf32TileDim == 0 || mn + (kIsKMajor ? outer_offset : 0) < kExtentMN) &&
                             k + (kIsKMajor ? 0 : outer_offset) < k_end;
      cp_async<16>(destination + (kIsKMajor ? outer_offset : outer_offset / 4) * kSmemStride,
                   source + outer_offset * kGmemStride, in_bounds);
    }
  }

  /// The warp reads mn_begin to mn_begin + 7. Each lane receives 4 consecutive k of one mn.
  __forceinline__ FloatVector<4> load_fragment(int mn_begin) const {
    const int mn = mn_begin + get_lane_id() / 4;
    if constexpr (kIsKMajor) return load_elements<4>(&values[mn][get_lane_id() % 4 * 4]);
    FloatVector<4> fragment;
#pragma unroll
    for (int j = 0; j < 4; ++j) fragment[j] = values[4 * j + get_lane_id() % 4][mn];
    return fragment;
  }
};

struct Stage {
  OperandTile<GEMM_M, !A_TRANSPOSED> a;
  OperandTile<GEMM_N, B_TRANSPOSED> b;
};

using WarpAccumulator = Accumulator<kWarpTileM, kWarpTileN>;

/// Accumulates one K tile into the warp's kWarpTileM x kWarpTileN output tile.
__forceinline__ void compute_warp_mma(WarpAccumulator& accum, const Stage& stage, int warp_row, int warp_column) {
  Tf32x3FragmentA a_fragments[kWarpTileM / 16][2];
#pragma unroll
  for (int r = 0; r < WarpAccumulator::kRowsPerThread; ++r) {
    const FloatVector<4> fragment = stage.a.load_fragment(warp_row + 8 * r);
#pragma unroll
    for (int j = 0; j < 4; ++j) a_fragments[r / 2][j / 2].set_element(j % 2 * 2 + r % 2, fragment[j]);
  }
#pragma unroll
  for (int n = 0; n < kWarpTileN / 8; ++n) {
    const FloatVector<4> fragment = stage.b.load_fragment(warp_column + 8 * n);
    Tf32x3FragmentB<4> b_fragment;
#pragma unroll
    for (int j = 0; j < 4; ++j) b_fragment.set_element(j, fragment[j]);
#pragma unroll
    for (int m = 0; m < kWarpTileM / 16; ++m) mma_tf32x3(accum.values[m][n], a_fragments[m], b_fragment);
  }
}

/// Stores the warp's tile to partials[split_index]. Split 0 adds bias and C.
__forceinline__ void run_epilogue(WarpAccumulator& accum, const GemmTf32x3Args& args, int split_index, int first_row,
                                  int first_column) {
  const int row = first_row + WarpAccumulator::get_row(0);
  const int column = first_column + WarpAccumulator::get_column(0);
  const i64 base_offset = i64{row} * GEMM_N + column;
  float* const destination = args.partials + i64{split_index} * GEMM_M * GEMM_N + base_offset;
#pragma unroll
  for (int r = 0; r < WarpAccumulator::kRowsPerThread; ++r) {
#pragma unroll
    for (int n = 0; n < kWarpTileN / 8; ++n) {
      if ((GEMM_M % kTf32TileDim != 0 && row + 8 * r >= GEMM_M) ||
          (GEMM_N % kTf32TileDim != 0 && column + 8 * n >= GEMM_N))
        continue;
      const i64 offset = 8 * (i64{r} * GEMM_N + n);
      FloatVector<2> values{accum(r, 2 * n), accum(r, 2 * n + 1)};
      if (HAS_BIAS && split_index == 0) values += load_elements<2>(args.bias + column + 8 * n);
      if (HAS_C && split_index == 0) values += load_elements<2>(args.c + base_offset + offset);
      store_elements(destination + offset, values);
    }
  }
}

extern "C" __device__ const LaunchConfig launch_config{.block_count = i64{kTileCount} * SPLIT_K,
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = kStages * sizeof(Stage),
                                                       .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm) gemm_tf32x3(const GemmTf32x3Args args) {
  pdl_wait_and_launch_dependents();
  auto& stages = get_dynamic_smem<Stage[kStages]>();
  // Tile scheduling: consecutive blocks advance along the smaller of M and N, so that operand stays in L2.
  const int tile_index = blockIdx.x % kTileCount;
  const int row = (GEMM_M < GEMM_N ? tile_index % kTileCountM : tile_index / kTileCountN) * kTf32TileDim;
  const int column = (GEMM_M < GEMM_N ? tile_index / kTileCountM : tile_index % kTileCountN) * kTf32TileDim;
  const int warp_row = threadIdx.x / 32 / kWarpCountN * kWarpTileM;
  const int warp_column = threadIdx.x / 32 % kWarpCountN * kWarpTileN;
  const int split_index = SPLIT_K == 1 ? 0 : blockIdx.x / kTileCount;
  const u32 first_k_tile = kTileCountK * split_index / SPLIT_K;
  const int k_end = minimum(kTileCountK * (split_index + 1) / SPLIT_K * kTileK, GEMM_K);

  // Prologue: issue the loads of the first kStages - 1 K tiles.
  const auto load_k_tile = [&](u32 k_tile) {
    const int k_begin = k_tile * kTileK;
    stages[k_tile % kStages].a.load_async(args.a, row, k_begin, k_end);
    stages[k_tile % kStages].b.load_async(args.b, column, k_begin, k_end);
    cp_async_commit();
  };
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) load_k_tile(first_k_tile + stage);

  // Mainloop.
  WarpAccumulator accum;
#pragma unroll 1
  for (u32 k_tile = first_k_tile; k_tile * kTileK < k_end; ++k_tile) {
    cp_async_wait_group<kStages - 2>();
    __syncthreads();  // k_tile is visible to all warps, and none still reads the stage that is loaded next
    load_k_tile(k_tile + kStages - 1);
    compute_warp_mma(accum, stages[k_tile % kStages], warp_row, warp_column);
  }
  // Epilogue.
  cp_async_wait_all();  // drains the zero-fill copies issued past k_end
  run_epilogue(accum, args, split_index, row + warp_row, column + warp_column);
}
