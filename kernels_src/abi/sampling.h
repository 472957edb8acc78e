// The arguments of the kernels in sampling/.
#pragma once

#include "abi/common.h"

namespace kiln {

/// Written to a sequence instead of a token id if sampling failed because a logit was not finite.
constexpr i32 kNoToken = -1;

struct RepetitionPenaltyArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"sampling/repetition_penalty.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of logits (e.g. 4000)
      "COLUMN_COUNT",  // columns of logits (e.g. 768)
      "MAX_SEQ_LEN",   // KV cache positions per slot (e.g. 1024)
  };
#endif
  const i32* sequences;     // token ids, [ROW_COUNT, MAX_SEQ_LEN + 1]
  const i32* positions;     // [ROW_COUNT]
  float* logits;            // [ROW_COUNT, COLUMN_COUNT]
  float* penalized_logits;  // workspace: [ROW_COUNT, MAX_SEQ_LEN]
  float penalty;
};

struct SampleTokenArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"sampling/sample.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of logits (e.g. 4000)
      "COLUMN_COUNT",  // columns of logits (e.g. 768)
      "VOCAB_SIZE",    // leading columns that are sampled (e.g. 700)
      "MAX_SEQ_LEN",   // KV cache positions per slot (e.g. 1024)
      "CLUSTER_SIZE",  // blocks per row (e.g. 8)
  };
#endif
  const float* logits;  // [ROW_COUNT, COLUMN_COUNT]; only the first VOCAB_SIZE columns are sampled
  const u64* rng_keys;  // [ROW_COUNT], as are max_positions, tokens and positions
  const i32* max_positions;
  i32 *tokens, *positions;
  i32* sequences;             // token ids, [ROW_COUNT, MAX_SEQ_LEN + 1]
  float inverse_temperature;  // 0 selects greedy decoding
  i32 top_k;                  // 0 disables top-k filtering
  float top_p;
};

}  // namespace kiln
