// Writes partial column sums [PARTIAL_COUNT, COLUMN_COUNT] of x [ROW_COUNT, COLUMN_COUNT]. This is the first stage of a
// bias gradient; sum_partials.cu is the second.
#include "abi/reduce.h"
#include "reduce/column_reduction.cuh"

using namespace kiln;

constexpr int kWarps = 8;         // tune: 4 8 16
constexpr int kRowsInFlight = 4;  // tune: 2 4 8
using Reduction = ColumnReduction<kWarps, kRowsInFlight>;

extern "C" __device__ const LaunchConfig launch_config = Reduction::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(32 * kWarps) sum_columns(const SumColumnsArgs args) {
  pdl_wait_and_launch_dependents();
  Reduction::reduce_columns(
      args.partials, [&](i64 offset) { return load_elements<Reduction::kVectorSize>(args.x + offset); },
      [](i64, const auto&) {});
}
