// d_token_embedding[tokens[r]] += dropout(d_out[r]), as a segmented reduction without atomics.
// d_out is [ROW_COUNT, COLUMN_COUNT], in sequences of SEQ_LEN rows. Dropout applies only if HAS_DROPOUT.
//
// `sorted_token_indices` is sorted by token id, so each token is one contiguous run. Each thread processes CHUNK_SIZE
// entries, which distributes even a very frequent token over many threads. It adds the runs that start in its chunk to
// d_token_embedding, and writes the sum of a run that started earlier to carries[chunk], for
// embedding_backward_carries.cu.
#include "abi/embedding.h"
#include "common/dropout.cuh"
#include "common/elementwise_grid.cuh"

using namespace kiln;

constexpr int kThreads = 128;  // tune: 64 128 256
using Grid = ElementwiseGrid<ceil_div(ROW_COUNT, CHUNK_SIZE), kThreads>;

extern "C" __device__ const LaunchConfig launch_config = Grid::kLaunchConfig;

extern "C" __global__ void __launch_bounds__(kThreads) embedding_backward_tokens(const EmbeddingBackwardArgs args) {
  pdl_wait_and_launch_dependents();
  const Grid coord;
  if (coord.is_out_of_bounds()) return;
  const DropoutMask mask(args.dropout, SEQ_LEN);
  const i64 begin = coord.row * CHUNK_SIZE;
  const i64 end = minimum<i64>(begin + CHUNK_SIZE, ROW_COUNT);
  const i32 carried_token = begin > 0 ? args.tokens[args.sorted_token_indices[begin - 1]] : -1;

  FloatVector<kVectorSize> sum;
  for (i64 sorted_index = begin; sorted_index < end; ++sorted_index) {
    const i32 row = args.sorted_token_indices[sorted_index];
    const i32 token = args.tokens[row];
    sum += apply_dropout(load_elements<kVectorSize>(args.d_out + coord.get_offset(row)), mask, row, coord.column);
    if (sorted_index + 1 < end && args.tokens[args.sorted_token_indices[sorted_index + 1]] == token) continue;
    if (token == carried_token) {
      store_elements(args.carries + coord.get_offset(coord.row), sum);
    } else {
      accumulate_elements(args.d_token_embedding + coord.get_offset(token), sum);
    }
    sum = {};
  }
}
