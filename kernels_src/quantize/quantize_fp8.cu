// Quantizes a bf16 matrix [ROW_COUNT, COLUMN_COUNT] to row-major and transposed copies of values * scale in FP8_FORMAT,
// and updates its amax. Used for weights, and for the outputs of kernels without fused quantization.
// One block processes a tile of kFp8RowAlignment rows and kTileColumns columns.
#include "abi/fp8.h"
#include "common/fp8_tile.cuh"

using namespace kiln;

constexpr int kTileColumns = 256;  // tune: 128 256 512
constexpr int kRowsInFlight = 4;
constexpr int kLanesPerRow = kTileColumns / 8;
constexpr int kThreads = kLanesPerRow * kFp8RowAlignment / kRowsInFlight;
constexpr i64 kRowTiles = ceil_div(ROW_COUNT, kFp8RowAlignment);
using Tile = Fp8TileWriter<kTileColumns, kThreads>;

extern "C" __device__ const LaunchConfig launch_config{.block_count = kRowTiles * ceil_div(COLUMN_COUNT, kTileColumns),
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = Tile::kSmemBytes,
                                                       .use_pdl = true};

// Without the minimum blocks per SM, some ptxas versions spill registers to fit one more block.
extern "C" __global__ void __launch_bounds__(kThreads, 1280 / kThreads) quantize_fp8(const QuantizeFp8Args args) {
  pdl_wait_and_launch_dependents();
  const i64 first_row = blockIdx.x % kRowTiles * kFp8RowAlignment;
  const int first_column = blockIdx.x / kRowTiles * kTileColumns;
  const int row = threadIdx.x / kLanesPerRow * kRowsInFlight;
  const int column = threadIdx.x % kLanesPerRow * 8;
  FloatVector<8> values[kRowsInFlight];
#pragma unroll
  for (int r = 0; r < kRowsInFlight; ++r) {
    if (first_row + row + r >= ROW_COUNT || first_column + column >= COLUMN_COUNT) continue;
    values[r] = load_elements<8>(args.values + (first_row + row + r) * COLUMN_COUNT + first_column + column);
  }
  Tile tile(args.fp8);
#pragma unroll
  for (int r = 0; r < kRowsInFlight; ++r) tile.write_vector(row + r, column, values[r]);
  tile.store_tile(first_row, first_column);
}
