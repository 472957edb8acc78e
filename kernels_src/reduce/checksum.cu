// *total += a hash of `word_count` 16-bit words. Used to test whether the outputs of two cuBLASLt algorithms are
// bitwise identical.
#include "abi/reduce.h"
#include "common/vector_io.cuh"
#include "math/random.h"

using namespace kiln;

constexpr int kThreads = 256;
constexpr int kBlocks = 8 * SM_COUNT;

extern "C" __device__ const LaunchConfig launch_config{.block_count = kBlocks, .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) checksum(const ChecksumArgs args) {
  u64 sum = 0;
#pragma unroll 8
  for (i64 i = get_global_thread_index<kThreads>(); i < args.word_count; i += kBlocks * kThreads) {
    sum += random_bits(args.words[i], i);
  }
  atomicAdd(args.total, sum);  // integer addition is associative, so the result is deterministic
}
