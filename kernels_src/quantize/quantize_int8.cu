// Quantizes weights [ROW_COUNT, COLUMN_COUNT] to int8 with one scale per row. With z = (weights - mean) / stddev per
// column if column_stats is present, and z = weights otherwise:
//   scales[r] = max(abs(z[r])) / 127;  quantized[r][c] = round(z[r][c] / scales[r])
// Overwrites weights with the dequantized values. One block processes one row.
#include "abi/int8.h"
#include "common/reduce.cuh"
#include "math/int8.h"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256

extern "C" __device__ const LaunchConfig launch_config{.block_count = ROW_COUNT, .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) quantize_int8(const QuantizeInt8Args args) {
  const i64 row = blockIdx.x;
  float* weights = args.weights + row * COLUMN_COUNT;
  const auto get_column_stats = [&](int c) {
    return args.column_stats != nullptr ? args.column_stats[c] : ColumnStats{};
  };
  float amax = 0;
  float nan_accumulator = 0;  // NaN if a weight is not finite; added to the scale, as int8 cannot hold NaN
  for (int c = threadIdx.x; c < COLUMN_COUNT; c += kThreads) {
    const float standardized = get_column_stats(c).standardize(weights[c]);
    amax = fmaxf(amax, fabsf(standardized));
    nan_accumulator += 0 * standardized;
  }
  amax = block_reduce<kThreads>(FloatVector<1>{amax}, MaxOp{})[0];
  const float scale = amax / kMaxInt8 + block_reduce<kThreads>(FloatVector<1>{nan_accumulator})[0];
  if (threadIdx.x == 0) args.scales[row] = scale;
  for (int c = threadIdx.x; c < COLUMN_COUNT; c += kThreads) {
    const i8 quantized = args.quantized[row * COLUMN_COUNT + c] =
        round_to_int8(get_column_stats(c).standardize(weights[c]), scale);
    weights[c] = get_column_stats(c).destandardize(static_cast<float>(quantized) * scale);
  }
}
