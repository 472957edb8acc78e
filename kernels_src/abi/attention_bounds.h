// The bounds of a sliding-window or document mask, and the arguments of the kernel that computes them.
#pragma once

#include "abi/common.h"

namespace kiln {

/// The attention mask bounds of one position, as positions in its sequence. Both are non-decreasing along a sequence.
struct alignas(8) AttentionBounds {
  i32 first_key;   // the first key that this position's query attends to
  i32 last_query;  // the last query that attends to this position's key
};

struct AttentionBoundsArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"attention/attention_bounds.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",  // entries of bounds (e.g. 4000)
      "SEQ_LEN",    // tokens per sequence (e.g. 1000)
  };
#endif
  const i32* tokens;
  const i32* positions;  // optional
  AttentionBounds* bounds;
  i32 window_size;
  i32 document_separator;  // negative disables the document mask
};

}  // namespace kiln
