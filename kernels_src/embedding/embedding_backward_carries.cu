// The second stage of the segmented reduction in embedding_backward_tokens.cu. For each run of equal tokens that
// crosses a chunk boundary, the threads of the chunk where the run starts compute
//   d_token_embedding[token] += the sum of carries[chunk] over the run's later chunks
// carries is [ceil(ROW_COUNT / CHUNK_SIZE), COLUMN_COUNT].
#include "abi/embedding.h"
#include "common/dropout.cuh"
#include "common/elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256
constexpr i64 kChunks = ceil_div(ROW_COUNT, CHUNK_SIZE);
using Grid = ElementwiseGrid<kChunks, kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) embedding_backward_carries(const EmbeddingBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  const auto get_sorted_token = [&](i64 sorted_index) { return args.tokens[args.sorted_token_indices[sorted_index]]; };
  const i64 next_chunk = coord.row + 1;
  if (next_chunk >= kChunks) return;
  const i32 token = get_sorted_token(next_chunk * CHUNK_SIZE);
  const bool run_continues = get_sorted_token(next_chunk * CHUNK_SIZE - 1) == token;
  const bool run_started_earlier = coord.row > 0 && get_sorted_token(coord.row * CHUNK_SIZE - 1) == token;
  if (!run_continues || run_started_earlier) return;

  // Find the run's last chunk first, by binary search, so that the loads below can be in flight together.
  i64 last_chunk = next_chunk;
  for (i64 end_chunk = kChunks; end_chunk - last_chunk > 1;) {
    const i64 middle_chunk = (last_chunk + end_chunk) / 2;
    (get_sorted_token(middle_chunk * CHUNK_SIZE) == token ? last_chunk : end_chunk) = middle_chunk;
  }
  FloatVector<kVectorSize> sum;
#pragma unroll 8
  for (i64 chunk = next_chunk; chunk <= last_chunk; ++chunk)
    sum += load_elements<kVectorSize>(args.carries + coord.get_offset(chunk));
  accumulate_elements(args.d_token_embedding + coord.get_offset(token), sum);
}
