// The arguments of the LayerNorm and RMSNorm kernels in norm/.
#pragma once

#include "abi/fp8.h"

namespace kiln {

struct NormArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"norm/norm_forward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",      // rows of x (e.g. 4000)
      "COLUMN_COUNT",   // columns of x (e.g. 768)
      "SEQ_LEN",        // tokens per sequence (e.g. 1000)
      "SUBTRACT_MEAN",  // 1 for LayerNorm, 0 for RMSNorm (e.g. 1)
      "HAS_BIAS",       // whether bias is present (e.g. 1)
      "HAS_BRANCH",     // whether branch is added to x (e.g. 1)
      "HAS_DROPOUT",    // whether dropout applies to branch (e.g. 1)
      "FP8_FORMAT",     // the Fp8Format of fp8 (e.g. 1)
  };
#endif
  const Element* x;
  const Element* branch;
  const float* weight;
  const float* bias;  // optional
  Element* sum;
  Element* out;
  float* stats;   // [ROW_COUNT, 2]: mean, rstd (1 / standard deviation)
  Fp8Output fp8;  // replaces out if FP8_FORMAT is nonzero
  DropoutParams dropout;
  float epsilon;
};

struct NormBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"norm/norm_backward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",      // rows of sum (e.g. 4000)
      "COLUMN_COUNT",   // columns of sum (e.g. 768)
      "SEQ_LEN",        // tokens per sequence (e.g. 1000)
      "PARTIAL_COUNT",  // number of blocks, each of which writes partial sums (e.g. 100)
      "SUBTRACT_MEAN",  // 1 for LayerNorm, 0 for RMSNorm (e.g. 1)
      "HAS_BIAS",       // if 0, partials contains only d_weight (e.g. 1)
      "HAS_RESIDUAL",   // whether d_residual is present (e.g. 1)
      "HAS_DROPOUT",    // whether dropout applies to d_branch (e.g. 1)
      "FP8_FORMAT",     // the Fp8Format of fp8 (e.g. 1)
  };
#endif
  const Element* d_out;
  const Element* d_residual;  // optional
  const Element* sum;
  const float* stats;
  const float* weight;
  Element* d_sum;
  Element* d_branch;
  float* partials;  // [PARTIAL_COUNT, 3, COLUMN_COUNT]: d_weight, d_bias, the column sums of d_branch
  Fp8Output fp8;    // replaces d_branch if FP8_FORMAT is nonzero
  DropoutParams dropout;
};

}  // namespace kiln
