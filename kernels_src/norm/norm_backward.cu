// The backward pass of norm_forward.cu, on [ROW_COUNT, COLUMN_COUNT] with SEQ_LEN rows per sequence. With n the
// normalized row and g = d_out * weight:
//   d_sum    = d_residual + (g - mean(g) - n * mean(g * n)) * rstd
//   d_branch = dropout(d_sum)
// d_residual applies only if HAS_RESIDUAL, and mean(g) only if SUBTRACT_MEAN. If FP8_FORMAT is nonzero, d_branch is
// stored as FP8 copies; otherwise it is stored only if HAS_DROPOUT, as it equals d_sum without dropout.
//
// Each of the PARTIAL_COUNT blocks also writes the sums of d_out * n, d_out and d_branch over its rows to `partials`:
// the gradients of the norm's weight, of its bias, and of the bias of the GEMM that produced the branch. Without
// HAS_BIAS it writes only the first.
#include "abi/norm.h"
#include "norm/row_slice.cuh"

using namespace kiln;

constexpr int kRowsWithoutFp8 = 1;  // tune: 1 2 4
constexpr int kRowsWithFp8 = 2;     // tune: 1 2 4
constexpr int kRows = FP8_FORMAT ? kRowsWithFp8 : kRowsWithoutFp8;

// With FP8, a block processes the rows of one FP8 tile; otherwise, every PARTIAL_COUNT-th group of kRows rows.
constexpr int kBlockRows = FP8_FORMAT ? kFp8RowAlignment : kRows;
constexpr int kRowStride = FP8_FORMAT ? kRows : PARTIAL_COUNT * kRows;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = PARTIAL_COUNT, .threads_per_block = kThreads, .smem_bytes = Tile::kSmemBytes, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) norm_backward(const NormBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const DropoutMask mask(args.dropout, SEQ_LEN);
  const RowSlice weight = RowSlice::load_row(args.weight);
  RowSlice d_weight, d_bias, d_branch_bias;

  Tile tile(args.fp8);
  const i64 block_first_row = i64{blockIdx.x} * kBlockRows;
#pragma unroll 1
  for (i64 first_row = block_first_row; first_row < (FP8_FORMAT ? block_first_row + kBlockRows : ROW_COUNT);
       first_row += kRowStride) {
    const auto is_valid_row = [&](int r) { return ROW_COUNT % kBlockRows == 0 || first_row + r < ROW_COUNT; };
    RowSlice g[kRows], n[kRows], d_sum[kRows];
    FloatVector<kRows> rstd;
    FloatVector<2 * kRows> sums;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!is_valid_row(r)) continue;
      g[r] = RowSlice::load_row(args.d_out, first_row + r);
      n[r] = RowSlice::load_row(args.sum, first_row + r);
      if constexpr (HAS_RESIDUAL) d_sum[r] = RowSlice::load_row(args.d_residual, first_row + r);
      const auto stats = load_elements<2>(args.stats + 2 * (first_row + r));
      rstd[r] = stats[1];
#pragma unroll
      for (int i = 0; i < kElementsPerThread; ++i) {
        n[r][i] = (n[r][i] - stats[0]) * stats[1];
        d_weight[i] += g[r][i] * n[r][i];
        d_bias[i] += g[r][i];
        g[r][i] *= weight[i];
        if constexpr (SUBTRACT_MEAN) sums[2 * r] += g[r][i];
        sums[2 * r + 1] += g[r][i] * n[r][i];
      }
    }
    sums = block_reduce<kThreads>(sums);

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (!is_valid_row(r)) continue;
      const float mean_g = sums[2 * r] * (1.0F / COLUMN_COUNT);
      const float mean_gn = sums[2 * r + 1] * (1.0F / COLUMN_COUNT);
#pragma unroll
      for (int i = 0; i < kElementsPerThread; ++i) d_sum[r][i] += (g[r][i] - mean_g - n[r][i] * mean_gn) * rstd[r];
      d_sum[r].store_row(args.d_sum, first_row + r);
      if constexpr (HAS_DROPOUT) {
        d_sum[r].apply_dropout_mask(mask, first_row + r);
        if constexpr (!FP8_FORMAT) d_sum[r].store_row(args.d_branch, first_row + r);
      }
#pragma unroll
      for (int i = 0; i < kElementsPerThread; ++i) d_branch_bias[i] += d_sum[r][i];
    }
#if FP8_FORMAT
#pragma unroll
    for (int r = 0; r < kRows; ++r) d_sum[r].write_to_tile(tile, first_row + r - block_first_row);
#endif
  }
  if constexpr (FP8_FORMAT) tile.store_tile(block_first_row);

  d_weight.store_row(args.partials, (HAS_BIAS ? 3 : 1) * blockIdx.x);
  if constexpr (HAS_BIAS) {
    d_bias.store_row(args.partials, 3 * blockIdx.x + 1);
    d_branch_bias.store_row(args.partials, 3 * blockIdx.x + 2);
  }
}
