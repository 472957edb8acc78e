// decode_linear on CUDA cores, for any shape and dtype. decode_linear.cuh gives the formula, shapes and constants.
// One warp computes kColumnsPerWarp outputs of one row. Consecutive blocks compute the other rows of the same columns,
// so that the weights are read from DRAM once.
#include "abi/decode_linear.h"
#include "decode_linear/decode_linear.cuh"

using namespace kiln;

constexpr int kWarps = 4;  // tune: 2 4 8
constexpr int kColumnsPerWarp = GEMM_N % 2 == 0 ? 2 : 1;
constexpr int kVectorSize = get_vector_size(GEMM_K);

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = GEMM_M * ceil_div(GEMM_N, kWarps* kColumnsPerWarp),
    .threads_per_block = 32 * kWarps,
    .use_pdl = true};

inline FloatVector<kVectorSize> load_weights(const Weight* source) {
#if INT8_WEIGHTS
  const auto bytes = *reinterpret_cast<const AlignedArray<i8, kVectorSize>*>(source);
  FloatVector<kVectorSize> values;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] = bytes.elements[i];
  return values;
#else
  return load_elements<kVectorSize>(source);
#endif
}

extern "C" __global__ void __launch_bounds__(32 * kWarps, 16 / kWarps) decode_linear_simt(const DecodeLinearArgs args) {
  const int lane = threadIdx.x % 32;
  const i64 row = blockIdx.x % GEMM_M;
  const i64 column = (static_cast<i64>(blockIdx.x) / GEMM_M * kWarps + threadIdx.x / 32) * kColumnsPerWarp;
  if (column >= GEMM_N) return;
  if (row == 0 && lane == 0) prefetch_l2(get_weight_row(args, column), kColumnsPerWarp * GEMM_K);
  Epilogue<kColumnsPerWarp> epilogue;
  epilogue.load_parameters(args, column);
  pdl_wait_and_launch_dependents();
  epilogue.load_inputs(args, row, column);

  const Element* x = args.x + row * GEMM_K;
  RowMoments moments;
  if constexpr (HAS_NORM) {
#pragma unroll 4
    for (int k = lane * kVectorSize; k < GEMM_K; k += 32 * kVectorSize) {
      for (const float value : load_elements<kVectorSize>(x + k).values) moments.add(value);
    }
  }
  const RowNormalizer normalizer(moments.reduce_over_lanes < HAS_NORM ? 32 : 1 > (), args.epsilon);

  FloatVector<kColumnsPerWarp> sums;
#pragma unroll 4
  for (int k = lane * kVectorSize; k < GEMM_K; k += 32 * kVectorSize) {
    auto inputs = load_elements<kVectorSize>(x + k);
    if constexpr (HAS_NORM) {
      const auto weight = load_elements<kVectorSize>(args.norm_weight + k);
      const auto bias = HAS_NORM_BIAS ? load_elements<kVectorSize>(args.norm_bias + k) : FloatVector<kVectorSize>{};
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) inputs[i] = normalizer(inputs[i], weight[i], bias[i]);
    }
#pragma unroll
    for (int c = 0; c < kColumnsPerWarp; ++c) {
      const auto weights = load_weights(get_weight_row(args, column + c) + k);
#pragma unroll
      for (int i = 0; i < kVectorSize; ++i) sums[c] += inputs[i] * weights[i];
    }
  }
#pragma unroll
  for (int c = 0; c < kColumnsPerWarp; ++c) sums[c] = warp_reduce<32>(sums[c]);
  if (lane == 0) epilogue.store_output(args, row, column, sums);
}
