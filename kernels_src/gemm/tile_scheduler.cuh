// Tile shape, cluster shape and rasterization order of the sm_90 GEMM, for a GEMM_M x GEMM_N x GEMM_K problem.
#pragma once

#include "abi/tensor_map.h"
#include "common/vector_io.cuh"

namespace kiln {

constexpr int kTileCountM = ceil_div(GEMM_M, kGemmTileM);

/// Selects the tile's N extent (64, 128 or 192) that minimizes wave count * cost per tile. Wide tiles load fewer bytes
/// per FLOP; narrow tiles occupy more SMs on a small problem.
constexpr int select_tile_n() {
  const auto estimate_cost = [](int tile_n) {
    return ceil_div(kTileCountM * ceil_div(GEMM_N, tile_n), SM_COUNT) * (tile_n + 64);
  };
  const int best_wide_tile_n = estimate_cost(192) <= estimate_cost(128) ? 192 : 128;
  return estimate_cost(best_wide_tile_n) <= estimate_cost(64) ? best_wide_tile_n : 64;
}

constexpr int kGemmTileN = select_tile_n();
constexpr int kTileCountN = ceil_div(GEMM_N, kGemmTileN);

/// The blocks of a cluster compute tiles that are adjacent in M, so they use the same B tile (TMA multicast).
constexpr int kClusterSize = kTileCountM % 2 == 0 ? 2 : 1;
constexpr int kClusterTileCountM = kTileCountM / kClusterSize;
constexpr int kClusterTileCount = kClusterTileCountM * kTileCountN;
constexpr int kClusterCount = minimum(kClusterTileCount, SM_COUNT / kClusterSize);

/// L2 swizzle: tiles are visited column by column within a group of kSwizzleGroupSize cluster rows, whose rows of A
/// (about kL2GroupElements elements) stay in L2. If all of B fits in kL2BudgetElements, a group size of 1 gives the
/// most contiguous stores. An A of up to twice that budget forms a single group, because a second group would reread
/// all of B.
constexpr i64 kL2BudgetElements = i64{4} << 20;
constexpr i64 kL2GroupElements =
    i64{GEMM_M} * GEMM_K <= 2 * kL2BudgetElements ? 2 * kL2BudgetElements : kL2BudgetElements;
constexpr int kSwizzleGroupSize =
    i64{GEMM_N} * GEMM_K <= kL2BudgetElements ? 1 : ceil_div(kL2GroupElements / GEMM_K, i64{kClusterSize} * kGemmTileM);

/// Origin of this block's output tile within cluster tile `tile_index`.
struct GemmWorkTile {
  int row, column;

  explicit GemmWorkTile(u32 tile_index) {
    const u32 first_cluster_row = tile_index / (kSwizzleGroupSize * kTileCountN) * kSwizzleGroupSize;
    const u32 index_in_group = tile_index % (kSwizzleGroupSize * kTileCountN);
    const u32 group_size = kClusterTileCountM % kSwizzleGroupSize == 0
                               ? kSwizzleGroupSize
                               : minimum<u32>(kSwizzleGroupSize, kClusterTileCountM - first_cluster_row);
    row = ((first_cluster_row + index_in_group % group_size) * kClusterSize + blockIdx.x % kClusterSize) * kGemmTileM;
    column = index_in_group / group_size * kGemmTileN;
  }
};

}  // namespace kiln
