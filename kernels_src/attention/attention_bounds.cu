// Computes the bounds of the sliding window and document masks. For each position:
//   first_key    the first key that it attends to as a query
//   last_query   the last query that attends to it as a key
// Both are less than `window` positions away and in the same document. A `separator` token starts a document.
//
// Shapes: tokens [sequences, SEQ_LEN]; bounds [ROW_COUNT], with one row per token or, if `positions` is not null, one
// row per sequence. One warp per row scans backward and forward for the nearest separator.
// Constants: see AttentionBoundsArgs.
#include "abi/attention_bounds.h"
#include "common/vector_io.cuh"

using namespace kiln;

constexpr int kWarps = 8;  // tune: 2 4 8

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = ceil_div(ROW_COUNT, kWarps), .threads_per_block = 32 * kWarps, .use_pdl = true};

/// Returns the distance from `start` to the nearest `separator` in `direction` (1 or -1), at most `max_distance`.
inline int find_separator_distance(i32 separator, const i32* start, int direction, int max_distance) {
  for (int base = 0; base < max_distance && separator >= 0; base += 32) {
    const int distance = base + threadIdx.x % 32;
    const u32 match_mask =
        __ballot_sync(0xffffffffU, distance < max_distance && start[distance * direction] == separator);
    if (match_mask != 0) return base + __ffs(match_mask) - 1;
  }
  return max_distance;
}

extern "C" __global__ void __launch_bounds__(32 * kWarps) attention_bounds(const AttentionBoundsArgs args) {
  pdl_wait_and_launch_dependents();
  const i64 row = get_global_thread_index<32 * kWarps>() / 32;
  if (row >= ROW_COUNT) return;
  const int position = args.positions != nullptr ? args.positions[row] : row % SEQ_LEN;
  const i32* const current_token = args.tokens + (args.positions != nullptr ? row * SEQ_LEN + position : row);
  const AttentionBounds row_bounds{
      position -
          find_separator_distance(args.document_separator, current_token, -1, minimum(args.window_size - 1, position)),
      position + find_separator_distance(args.document_separator, current_token + 1, 1,
                                         minimum(args.window_size, SEQ_LEN - position) - 1)};
  if (threadIdx.x % 32 == 0) args.bounds[row] = row_bounds;
}
