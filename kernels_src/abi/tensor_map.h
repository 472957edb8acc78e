// The tensor maps in the arguments of the sm90_* kernels. TMA transfers their bf16 matrices in swizzled tiles of 64
// columns: 64x64 tiles for wgmma operands, and 16x64 tiles that a single warp loads or stores.
#pragma once

#include "abi/fp8.h"

namespace kiln {

constexpr int kTileDim = 64;       // rows and columns of a wgmma operand tile
constexpr int kWarpTileRows = 16;  // rows of such a tile per warp of a warpgroup

/// A CUtensorMap for a [batch, rows, columns] tensor, with a box of kBoxRows rows of kBoxRowBytes bytes.
/// Out-of-bounds loads return zeros, and out-of-bounds stores are discarded.
template <int kBoxRows, int kBoxRowBytes>
struct alignas(64) TensorMap {
  u64 opaque[16];
};
using TensorMap64x64 = TensorMap<kTileDim, 128>;
using TensorMap16x64 = TensorMap<kWarpTileRows, 128>;
using TensorMapFp8 = TensorMap<kTileDim, 64>;

/// Tensor maps of an output that is stored in bf16, in FP8 (row-major and transposed), or in both.
struct OutputTensorMaps {
  TensorMap16x64 bf16_map;
  TensorMapFp8 fp8_map, fp8_transposed_map;
  Fp8Scale* scale;
};

/// M extent of a GEMM tile. Each of the 4 warps that compute a tile writes one row of partial column sums.
constexpr int kGemmTileM = 128;

/// GEMM operands A and B. The tensor map of an FP8 operand treats each pair of values as one 16-bit element.
struct GemmOperands {
  TensorMap64x64 a, b;
  const Fp8Scale* a_scale;
  const Fp8Scale* b_scale;
};

}  // namespace kiln
