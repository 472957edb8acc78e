// 1-bit decompression (see math/one_bit.h): values = the sum of PARTIAL_COUNT decoded matrices, in a fixed order.
// values is [ROW_COUNT, COLUMN_COUNT] and codes is [PARTIAL_COUNT, ROW_COUNT, count_code_words(COLUMN_COUNT)].
#include "abi/one_bit.h"
#include "common/vector_io.cuh"
#include "math/one_bit.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
constexpr int kVectorSize = 4;
constexpr i64 kElementCount = i64{ROW_COUNT} * COLUMN_COUNT;

extern "C" __device__ const LaunchConfig launch_config{.block_count = ceil_div(kElementCount / kVectorSize, kThreads),
                                                       .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) one_bit_decompress(const OneBitDecompressArgs args) {
  const i64 offset = get_global_thread_index<kThreads>() * kVectorSize;
  if (offset >= kElementCount) return;
  FloatVector<kVectorSize> sums;
  for (i64 partial_index = 0; partial_index < PARTIAL_COUNT; ++partial_index) {
    const u32* const code =
        args.codes + (partial_index * ROW_COUNT + offset / COLUMN_COUNT) * count_code_words(COLUMN_COUNT);
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) sums[i] += decode_one_bit(code, offset % COLUMN_COUNT + i);
  }
  store_elements(args.values + offset, sums);
}
