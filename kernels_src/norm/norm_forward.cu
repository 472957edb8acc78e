// Fused residual addition and LayerNorm or RMSNorm, on [ROW_COUNT, COLUMN_COUNT] with SEQ_LEN rows per sequence:
//   sum = x + dropout(branch)                      (if HAS_BRANCH; otherwise sum is x and is not stored)
//   out = (sum - mean) * rstd * weight + bias      (stored as FP8 copies if FP8_FORMAT is nonzero)
// rstd is 1 / sqrt(variance + epsilon), and stats[r] = {mean, rstd}. Without SUBTRACT_MEAN the mean is 0, which gives
// RMSNorm. Dropout applies only if HAS_DROPOUT, and the bias only if HAS_BIAS.
#include "abi/norm.h"
#include "norm/row_slice.cuh"

using namespace kiln;

constexpr int kRows = 4;  // tune: 1 2 4 8
constexpr int kBlockRows = FP8_FORMAT ? kFp8RowAlignment : kRows;

extern "C" __device__ const LaunchConfig launch_config{.block_count = ceil_div(ROW_COUNT, kBlockRows),
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = Tile::kSmemBytes,
                                                       .use_pdl = true};

/// Normalizes kRows rows from `first_row` and calls store_row(out, row) for each. For row >= ROW_COUNT, out is zero.
template <class StoreFunction>
__forceinline__ void normalize_rows(const NormArgs& args, i64 first_row, StoreFunction store_row) {
  const auto is_valid_row = [&](int r) { return ROW_COUNT % kBlockRows == 0 || first_row + r < ROW_COUNT; };
  const DropoutMask mask(args.dropout, SEQ_LEN);

  RowSlice sum[kRows];
  FloatVector<kRows> row_sums;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!is_valid_row(r)) continue;
    sum[r] = RowSlice::load_row(args.x, first_row + r);
    if constexpr (HAS_BRANCH) {
      RowSlice branch = RowSlice::load_row(args.branch, first_row + r);
      branch.apply_dropout_mask(mask, first_row + r);
      // Round to Element here, so that the statistics match the stored values that the backward pass reads.
#pragma unroll
      for (int i = 0; i < kElementsPerThread; ++i) sum[r][i] = round_to_dtype<Element>(sum[r][i] + branch[i]);
    }
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) row_sums[r] += sum[r][i];
  }
  row_sums = SUBTRACT_MEAN ? block_reduce<kThreads>(row_sums) : FloatVector<kRows>{};

  // Two-pass variance: E[x^2] - E[x]^2 would suffer cancellation on the outlier channels of pretrained models.
  FloatVector<kRows> square_sums;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (HAS_BRANCH && is_valid_row(r)) sum[r].store_row(args.sum, first_row + r);
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) {
      sum[r][i] -= row_sums[r] * (1.0F / COLUMN_COUNT);
      if (RowSlice::is_valid_vector(i / kVectorSize)) square_sums[r] += sum[r][i] * sum[r][i];
    }
  }
  square_sums = block_reduce<kThreads>(square_sums);

  const RowSlice weight = RowSlice::load_row(args.weight);
  const RowSlice bias = HAS_BIAS ? RowSlice::load_row(args.bias) : RowSlice{};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (!is_valid_row(r)) {
      store_row(RowSlice{}, first_row + r);
      continue;
    }
    const float rstd = rsqrtf(square_sums[r] * (1.0F / COLUMN_COUNT) + args.epsilon);
    RowSlice out;
#pragma unroll
    for (int i = 0; i < kElementsPerThread; ++i) out[i] = sum[r][i] * rstd * weight[i] + bias[i];
    store_row(out, first_row + r);
    if (threadIdx.x == 0)
      store_elements(args.stats + 2 * (first_row + r), FloatVector<2>{row_sums[r] * (1.0F / COLUMN_COUNT), rstd});
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) norm_forward(const NormArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 first_row = static_cast<i64>(blockIdx.x) * kBlockRows;
#if FP8_FORMAT
  Tile tile(args.fp8);
#pragma unroll 1
  for (int row_offset = 0; row_offset < kBlockRows; row_offset += kRows) {
    normalize_rows(args, first_row + row_offset,
                   [&](const RowSlice& out, i64 row) { out.write_to_tile(tile, row - first_row); });
  }
  tile.store_tile(first_row);
#else
  normalize_rows(args, first_row, [&](const RowSlice& out, i64 row) {
    if (ROW_COUNT % kRows == 0 || row < ROW_COUNT) out.store_row(args.out, row);
  });
#endif
}
