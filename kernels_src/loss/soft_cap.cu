// logits = cap * tanh(logits / cap), in place on [ROW_COUNT, COLUMN_COUNT].
// Only generation uses this kernel; the loss kernels fuse the soft cap.
#include "abi/loss.h"
#include "common/elementwise_grid.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using Grid = ElementwiseGrid<ROW_COUNT, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) soft_cap(const SoftCapArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  if (coord.is_out_of_bounds()) return;
  const LogitSoftCap cap(args.cap);
  auto logits = load_elements<kVectorSize>(args.logits + coord.get_offset(coord.row));
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) logits[i] = cap(logits[i]);
  store_elements(args.logits + coord.get_offset(coord.row), logits);
}
