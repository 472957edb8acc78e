// Elementwise activation, in place; the unfused epilogue of the MLP's first GEMM:
//   derivative = activation'(x) (optional output),   x = activation(x)
//
// Shapes (row-major): x and derivative [ROW_COUNT, COLUMN_COUNT]. Each thread processes kVectorsPerThread vectors.
// Constants: see ActivationArgs.
#include "abi/activation.h"
#include "common/vector_io.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kThreads = 256;         // tune: 128 256 512
constexpr int kVectorsPerThread = 2;  // tune: 1 2 4
constexpr i64 kElementCount = static_cast<i64>(ROW_COUNT) * COLUMN_COUNT;
constexpr int kVectorSize = get_vector_size(kElementCount);
constexpr i64 kElementsPerBlock = kThreads * kVectorsPerThread * kVectorSize;

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(kElementCount, kElementsPerBlock), .threads_per_block = kThreads, .use_pdl = true};

extern "C" __global__ void __launch_bounds__(kThreads) activation_forward(const ActivationArgs args) {
  pdl_wait_and_launch_dependents();
  const auto get_offset = [](int vector_index) {
    return blockIdx.x * kElementsPerBlock + (vector_index * kThreads + threadIdx.x) * kVectorSize;
  };
  const auto is_in_bounds = [&](int vector_index) {
    return kElementCount % kElementsPerBlock == 0 || get_offset(vector_index) < kElementCount;
  };
  // Load: issue all loads before the first use, so that they are in flight together.
  FloatVector<kVectorSize> values[kVectorsPerThread];
#pragma unroll
  for (int vector_index = 0; vector_index < kVectorsPerThread; ++vector_index) {
    if (is_in_bounds(vector_index))
      values[vector_index] = load_elements<kVectorSize>(args.x + get_offset(vector_index));
  }
  // Apply the activation and store.
#pragma unroll
  for (int vector_index = 0; vector_index < kVectorsPerThread; ++vector_index) {
    FloatVector<kVectorSize> derivatives;
#pragma unroll
    for (int i = 0; i < kVectorSize; ++i) {
      const ActivationResult result = apply_activation(Activation(ACTIVATION), values[vector_index][i]);
      values[vector_index][i] = result.value;
      derivatives[i] = result.derivative;
    }
    if (is_in_bounds(vector_index)) store_elements(args.x + get_offset(vector_index), values[vector_index]);
    if (is_in_bounds(vector_index) && args.derivative != nullptr)
      store_elements(args.derivative + get_offset(vector_index), derivatives);
  }
}
