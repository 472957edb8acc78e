// destination[i] = source[i] for i < element_count, converted from bf16 (if FROM_BF16) or fp32 to Element. Used to cast
// newly set master weights to the compute dtype, and to cast gradients for communication between ranks.
#include "abi/optimizer.h"
#include "common/vector_io.cuh"

using namespace kiln;

#if FROM_BF16
using SourceElement = bf16;
#else
using SourceElement = float;
#endif

constexpr int kThreads = 256;
constexpr int kBlocks = 8 * SM_COUNT;

extern "C" __device__ const LaunchConfig launch_config{.block_count = kBlocks, .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) cast(const CastArgs args) {
#pragma unroll 4
  for (i64 i = get_global_thread_index<kThreads>(); i < args.element_count; i += kBlocks * kThreads) {
    store_elements(args.destination + i, load_elements<1>(static_cast<const SourceElement*>(args.source) + i));
  }
}
