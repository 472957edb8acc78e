// values[i] = mean + stddev * random_normal(rng_key, i), stored as Element, or as FP8 if FP8_FORMAT is nonzero.
// element_count is a run-time argument, so that one compiled kernel initializes every parameter.
#include "abi/optimizer.h"
#include "common/fp8.cuh"
#include "math/random.h"

using namespace kiln;

constexpr int kThreads = 256;
constexpr int kBlocks = 8 * SM_COUNT;

extern "C" __device__ const LaunchConfig launch_config{.block_count = kBlocks, .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) init_normal(const InitNormalArgs args) {
  for (i64 i = get_global_thread_index<kThreads>(); i < args.element_count; i += kBlocks * kThreads) {
    const float value = args.mean + args.stddev * random_normal(args.rng_key, i);
    if constexpr (FP8_FORMAT) {
      constexpr Fp8Scale kUnitScale{.scale = 1};
      static_cast<u8*>(args.values)[i] = Fp8Quantizer(&kUnitScale)(value, 0, 0, 0);
    } else {
      store_elements(static_cast<Element*>(args.values) + i, FloatVector<1>{value});
    }
  }
}
