// out[r] = dropout(token_embedding[tokens[r]] + position_embedding[positions ? positions[r] : r % SEQ_LEN])
// out is [ROW_COUNT, COLUMN_COUNT]. position_embedding is optional, and dropout applies only if HAS_DROPOUT.
#include "abi/embedding.h"
#include "common/dropout.cuh"
#include "common/elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 256;  // tune: 128 256 512
using Grid = ElementwiseGrid<ROW_COUNT, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) embedding_forward(const EmbeddingArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  if (coord.is_out_of_bounds()) return;
  auto sum = load_elements<kVectorSize>(args.token_embedding + coord.get_offset(args.tokens[coord.row]));
  if (args.position_embedding != nullptr) {
    const i64 position = args.positions != nullptr ? args.positions[coord.row] : coord.row % SEQ_LEN;
    sum += load_elements<kVectorSize>(args.position_embedding + coord.get_offset(position));
  }
  store_elements(args.out + coord.get_offset(coord.row),
                 apply_dropout(sum, DropoutMask(args.dropout, SEQ_LEN), coord.row, coord.column));
}
