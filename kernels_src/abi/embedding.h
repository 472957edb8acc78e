// The arguments of the kernels in embedding/.
#pragma once

#include "abi/common.h"

namespace kiln {

struct EmbeddingArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"embedding/embedding_forward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of out (e.g. 4000)
      "COLUMN_COUNT",  // columns of out (e.g. 768)
      "SEQ_LEN",       // tokens per sequence (e.g. 1000)
      "HAS_DROPOUT",   // whether dropout applies (e.g. 1)
  };
#endif
  const i32* tokens;
  const i32* positions;  // optional
  const float* token_embedding;
  const float* position_embedding;  // optional
  Element* out;
  DropoutParams dropout;
};

struct EmbeddingBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"embedding/embedding_backward_positions.cu",
                                                 "embedding/embedding_backward_tokens.cu",
                                                 "embedding/embedding_backward_carries.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of d_out (e.g. 4000)
      "COLUMN_COUNT",  // columns of d_out (e.g. 768)
      "SEQ_LEN",       // tokens per sequence (e.g. 1000)
      "CHUNK_SIZE",    // entries of sorted_token_indices per thread (e.g. 16)
      "HAS_DROPOUT",   // whether dropout applies (e.g. 1)
  };
#endif
  const i32* tokens;
  const i32* sorted_token_indices;  // row indices, sorted by token id
  const Element* d_out;
  float* d_token_embedding;
  float* d_position_embedding;
  float* carries;  // workspace: [ceil(ROW_COUNT / CHUNK_SIZE), COLUMN_COUNT]
  DropoutParams dropout;
  bool accumulate_positions;
};

}  // namespace kiln
