// 1-bit gradient compression with error feedback (see math/one_bit.h):
//   codes = encode(values + error_feedback);  error_feedback = values + error_feedback - decode(codes)
// values is [ROW_COUNT, COLUMN_COUNT] and codes is [ROW_COUNT, count_code_words(COLUMN_COUNT)].
// One warp processes one row.
#include "abi/one_bit.h"
#include "common/vector_io.cuh"
#include "math/one_bit.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
constexpr u32 kFullMask = 0xffffffffU;

extern "C" __device__ const LaunchConfig launch_config{.block_count = ceil_div(ROW_COUNT, kThreads / kBitsPerCodeWord),
                                                       .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) one_bit_compress(const OneBitCompressArgs args) {
  const i64 row = get_global_thread_index<kThreads>() / kBitsPerCodeWord;
  const int lane = threadIdx.x % kBitsPerCodeWord;
  if (row >= ROW_COUNT) return;
  const float* const values = args.values + row * COLUMN_COUNT;
  float* const error_feedback = args.error_feedback + row * COLUMN_COUNT;
  u32* const code = args.codes + row * count_code_words(COLUMN_COUNT);

  double low_sum = 0;
  double high_sum = 0;
  int high_count = 0;
#pragma unroll 4
  for (int i = lane; i < COLUMN_COUNT; i += kBitsPerCodeWord) {
    const float value = values[i] + error_feedback[i];
    const bool is_high = is_high_level(value);
    low_sum += is_high ? 0 : value;
    high_sum += is_high ? value : 0;
    const u32 bits = __ballot_sync(kFullMask, is_high);
    high_count += __popc(bits);
    if (lane == 0) code[1 + i / kBitsPerCodeWord] = bits;
  }
  for (int distance = kBitsPerCodeWord / 2; distance > 0; distance /= 2) {
    low_sum += __shfl_xor_sync(kFullMask, low_sum, distance);
    high_sum += __shfl_xor_sync(kFullMask, high_sum, distance);
  }

  const QuantizationLevels levels = QuantizationLevels::from_sums(low_sum, high_sum, high_count, COLUMN_COUNT);
  if (lane == 0) code[0] = levels.packed_levels;
  if (!levels.is_finite()) return;
#pragma unroll 4
  for (int i = lane; i < COLUMN_COUNT; i += kBitsPerCodeWord) {
    const float value = values[i] + error_feedback[i];
    error_feedback[i] = value - levels.get_level(is_high_level(value));
  }
}
