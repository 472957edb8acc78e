// The arguments of the sm_90 attention kernels.
#pragma once

#include "abi/attention_bounds.h"
#include "abi/tensor_map.h"

namespace kiln {

struct Sm90AttentionArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"attention/sm90_attention_forward.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",                 // number of sequences (e.g. 4)
      "SEQ_LEN",                    // tokens per sequence (e.g. 1000)
      "NUM_HEADS",                  // number of attention heads (e.g. 12)
      "HEAD_DIM",                   // elements per head (e.g. 64)
      "HAS_DROPOUT",                // whether dropout applies (e.g. 1)
      "HAS_ATTENTION_BOUNDS",       // whether bounds is present (e.g. true)
      "FP8_FORMAT",                 // the Fp8Format of out (e.g. 1)
      "HAS_BIAS",                   // read only by the backward code in sm90_attention.cuh (e.g. 1)
      "HAS_QK_NORM",                // likewise (e.g. 1)
      "ROPE_FREQUENCY_RATIO_BITS",  // likewise (e.g. 0x3fe0000000000000)
  };
#endif
  TensorMap64x64 qkv;
  OutputTensorMaps out;
  float* lse;
  const AttentionBounds* bounds;
  DropoutParams dropout;
  float scale;
};

/// Per-row statistics of one tile of 64 queries, written by the dQ kernel and read by the dK/dV kernel.
struct SoftmaxRowStats {
  float lse_log2[kTileDim];  // log-sum-exp in base 2
  float delta[kTileDim];     // rowsum(dO * O)
  u32 dropout_row_seeds[kTileDim];
};

struct Sm90AttentionBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"attention/sm90_attention_backward_dq.cu",
                                                 "attention/sm90_attention_backward_dkdv.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",                 // number of sequences (e.g. 4)
      "SEQ_LEN",                    // tokens per sequence (e.g. 1000)
      "NUM_HEADS",                  // number of attention heads (e.g. 12)
      "HEAD_DIM",                   // elements per head (e.g. 64)
      "HAS_DROPOUT",                // whether dropout applies (e.g. 1)
      "HAS_ATTENTION_BOUNDS",       // whether bounds is present (e.g. true)
      "FP8_FORMAT",                 // the Fp8Format of d_qkv (e.g. 1)
      "HAS_BIAS",                   // whether d_bias_partials is written (e.g. 1)
      "HAS_QK_NORM",                // whether queries and keys are RMS-normalized (e.g. 1)
      "ROPE_FREQUENCY_RATIO_BITS",  // the frequency ratio as fp64 bits; 0 disables RoPE (e.g. 0x3fe0000000000000)
  };
#endif
  TensorMap64x64 qkv, out, d_out;
  OutputTensorMaps d_qkv;
  const float* lse;
  const AttentionBounds* bounds;
  const float* inv_rms;
  SoftmaxRowStats* row_stats;  // [BATCH_SIZE, NUM_HEADS, ceil(SEQ_LEN / kTileDim)]
  /// Partial column sums of d_qkv, [BATCH_SIZE, ceil(SEQ_LEN / kTileDim), 3 * NUM_HEADS * HEAD_DIM].
  float* d_bias_partials;
  DropoutParams dropout;
  float scale;
};

}  // namespace kiln
