// One step of the exponential moving average of ELEMENT_COUNT fp32 weights: ema += ema_update_rate * (weights - ema).
#include "abi/optimizer.h"
#include "common/vector_io.cuh"

using namespace kiln;

constexpr int kThreads = 256;
constexpr int kVectorSize = get_vector_size<float>(ELEMENT_COUNT);

extern "C" __device__ const LaunchConfig launch_config{.block_count = ceil_div(ELEMENT_COUNT / kVectorSize, kThreads),
                                                       .threads_per_block = kThreads};

extern "C" __global__ void __launch_bounds__(kThreads) ema_update(const EmaUpdateArgs args) {
  const i64 offset = get_global_thread_index<kThreads>() * kVectorSize;
  if (offset >= ELEMENT_COUNT) return;
  const auto weights = load_elements<kVectorSize>(args.weights + offset);
  auto ema = load_elements<kVectorSize>(args.ema + offset);
  const float ema_update_rate = *args.ema_update_rate;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) ema[i] += ema_update_rate * (weights[i] - ema[i]);
  store_elements(args.ema + offset, ema);
}
