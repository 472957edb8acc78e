// The arguments of the QK-norm and RoPE kernels in rope/.
#pragma once

#include "abi/attention.h"
#include "abi/fp8.h"

namespace kiln {

struct QkNormRopeArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"rope/qk_norm_rope_forward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",                  // number of tokens (e.g. 4000)
      "SEQ_LEN",                    // tokens per sequence (e.g. 1000)
      "NUM_HEADS",                  // number of attention heads (e.g. 12)
      "HEAD_DIM",                   // elements per head (e.g. 64)
      "HAS_QK_NORM",                // whether queries and keys are RMS-normalized (e.g. 1)
      "ROPE_FREQUENCY_RATIO_BITS",  // the frequency ratio as fp64 bits; 0 disables RoPE (e.g. 0x3fe0000000000000)
  };
#endif
  Element* qkv;
  const i32* positions;  // optional
  float* inv_rms;        // [ROW_COUNT, 2, NUM_HEADS]
  float epsilon;
};

/// The kernel reads qkv and inv_rms, and updates d_qkv in place.
struct QkNormRopeBackwardArgs : AttentionBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"rope/qk_norm_rope_backward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",                  // number of tokens (e.g. 4000)
      "SEQ_LEN",                    // tokens per sequence (e.g. 1000)
      "NUM_HEADS",                  // number of attention heads (e.g. 12)
      "HEAD_DIM",                   // elements per head (e.g. 64)
      "HAS_QK_NORM",                // whether queries and keys are RMS-normalized (e.g. 1)
      "ROPE_FREQUENCY_RATIO_BITS",  // the frequency ratio as fp64 bits; 0 disables RoPE (e.g. 0x3fe0000000000000)
  };
#endif
};

}  // namespace kiln
