// Backward pass of gated_activation_forward.cu:
//   d_gates = d_out * activation'(gates) * values,   d_values = d_out * activation(gates)
//
// Shapes (row-major): x = [gates | values] and d_x = [d_gates | d_values] are [ROW_COUNT, 2 * COLUMN_COUNT]; d_out is
// [ROW_COUNT, COLUMN_COUNT]. Each thread processes one vector of d_out.
// Constants: see GatedActivationBackwardArgs.
#include "abi/activation.h"
#include "common/elementwise_grid.cuh"
#include "math/activations.h"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using Grid = ElementwiseGrid<ROW_COUNT, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads)
    gated_activation_backward(const GatedActivationBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid thread;
  if (thread.is_out_of_bounds()) return;
  const auto d_out = load_elements<kVectorSize>(args.d_out + thread.get_offset(thread.row));
  const auto gates = load_elements<kVectorSize>(args.x + thread.get_offset(2 * thread.row));
  const auto values = load_elements<kVectorSize>(args.x + thread.get_offset(2 * thread.row + 1));
  FloatVector<kVectorSize> d_gates, d_values;
#pragma unroll
  for (int i = 0; i < kVectorSize; ++i) {
    const ActivationResult gate = apply_activation(Activation(ACTIVATION), gates[i]);
    d_gates[i] = d_out[i] * gate.derivative * values[i];
    d_values[i] = d_out[i] * gate.value;
  }
  store_elements(args.d_x + thread.get_offset(2 * thread.row), d_gates);
  store_elements(args.d_x + thread.get_offset(2 * thread.row + 1), d_values);
}
