// The arguments of the sm_80 and SIMT attention kernels.
#pragma once

#include "abi/attention_bounds.h"

namespace kiln {

struct AttentionArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"attention/sm80_attention_forward.cu",
                                                 "attention/simt_attention_forward.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",            // number of sequences (e.g. 4)
      "SEQ_LEN",               // tokens per sequence (e.g. 1000)
      "NUM_HEADS",             // number of attention heads (e.g. 12)
      "HEAD_DIM",              // elements per head (e.g. 64)
      "HAS_DROPOUT",           // whether dropout applies (e.g. 1)
      "HAS_ATTENTION_BOUNDS",  // whether bounds is present (e.g. true)
  };
#endif
  const Element* qkv;             // [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]
  Element* out;                   // [BATCH_SIZE, SEQ_LEN, NUM_HEADS, HEAD_DIM]
  float* lse;                     // [BATCH_SIZE, NUM_HEADS, SEQ_LEN]: the log-sum-exp of each row of scores
  const AttentionBounds* bounds;  // [BATCH_SIZE, SEQ_LEN]
  DropoutParams dropout;
  float scale;
};

struct AttentionBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {
      "attention/sm80_attention_backward_dq.cu", "attention/sm80_attention_backward_dkdv.cu",
      "attention/simt_attention_backward_dq.cu", "attention/simt_attention_backward_dkdv.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",            // number of sequences (e.g. 4)
      "SEQ_LEN",               // tokens per sequence (e.g. 1000)
      "NUM_HEADS",             // number of attention heads (e.g. 12)
      "HEAD_DIM",              // elements per head (e.g. 64)
      "HAS_DROPOUT",           // whether dropout applies (e.g. 1)
      "HAS_ATTENTION_BOUNDS",  // whether bounds is present (e.g. true)
  };
#endif
  const Element* qkv;
  const Element* out;
  const float* lse;
  const AttentionBounds* bounds;
  const float* inv_rms;
  const Element* d_out;
  Element* d_qkv;
  float* delta;  // workspace with the shape of lse: dot(out, d_out), from the dQ kernel to the dK/dV kernel
  DropoutParams dropout;
  float scale;
};

}  // namespace kiln
