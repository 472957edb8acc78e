// Gated activation (GLU variants such as SwiGLU):
//   out = activation(gates) * values
//
// Shapes (row-major): x = [gates | values] is [ROW_COUNT, 2 * COLUMN_COUNT]; out is [ROW_COUNT, COLUMN_COUNT]. Each
// thread processes one vector of out.
// Constants: see GatedActivationArgs.
#include "abi/activation.h"
#include "common/elementwise_grid.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using Grid = ElementwiseGrid<ROW_COUNT, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) gated_activation_forward(const GatedActivationArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid thread;
  if (thread.is_out_of_bounds()) return;
  const auto gates = load_elements<kVectorSize>(args.x + thread.get_offset(2 * thread.row));
  auto values = load_elements<kVectorSize>(args.x + thread.get_offset(2 * thread.row + 1));
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) values[i] *= apply_activation(Activation(ACTIVATION), gates[i]).value;
  store_elements(args.out + thread.get_offset(thread.row), values);
}
