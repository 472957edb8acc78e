// The arguments of the kernels in loss/.
#pragma once

#include "abi/tensor_map.h"

namespace kiln {

struct CenterLmHeadArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"loss/center_lm_head.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",       // rows of the LM head (e.g. 4000)
      "COLUMN_COUNT",    // columns of the LM head (e.g. 768)
      "VOCAB_SIZE",      // rows that are not padding (e.g. 700)
      "MEAN_ROW_COUNT",  // leading rows whose mean is subtracted (e.g. 8)
  };
#endif
  const float* source;
  Element* destination;
};

struct SoftCapArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"loss/soft_cap.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of logits (e.g. 4000)
      "COLUMN_COUNT",  // columns of logits (e.g. 768)
  };
#endif
  float* logits;
  float cap;
};

struct CrossEntropyArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"loss/cross_entropy.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of logits (e.g. 4000)
      "COLUMN_COUNT",  // columns of logits (e.g. 768)
      "VOCAB_SIZE",    // columns that are not padding (e.g. 700)
      "HAS_SOFT_CAP",  // whether the logits are soft-capped first (e.g. 1)
  };
#endif
  const float* logits;
  const i32* targets;
  float* losses;
  Element* d_logits;  // optional, present together with state; may alias logits
  const StepState* state;
  float cap;
};

/// See loss/sm90_linear_cross_entropy.cuh. With exp_logits = exp(logits - target_logit), and the target's entry set to
/// minus the sum of the other entries, the gradient of a row of logits is row_scale * exp_logits.
struct Sm90LinearCrossEntropyArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {
      "loss/sm90_linear_cross_entropy_target_logit.cu", "loss/sm90_linear_cross_entropy_exp_gemm.cu",
      "loss/sm90_linear_cross_entropy_finalize.cu", "loss/sm90_linear_cross_entropy_scale_grad.cu"};
  static constexpr const char* kConstants[] = {
      "GEMM_M",            // number of tokens (e.g. 4000)
      "GEMM_N",            // rows of weight (e.g. 3072)
      "GEMM_K",            // columns of x and weight (e.g. 768)
      "VOCAB_SIZE",        // rows of weight that are not padding (e.g. 700)
      "COMPUTE_GRADIENT",  // if 0, only the loss is computed and exp_logits is not stored (e.g. 1)
      "HAS_SOFT_CAP",      // whether the logits are soft-capped first (e.g. 1)
      "FP8_FORMAT",        // read by the shared GEMM code; the host always passes 0 (e.g. 1)
  };
#endif
  GemmOperands operands;
  OutputTensorMaps exp_logits_maps;
  const bf16* x;
  const bf16* weight;  // LM head, [GEMM_N, GEMM_K]
  const i32* targets;
  const StepState* state;
  float* target_logits;  // [GEMM_M]
  float* partial_sums;   // [GEMM_M, number of N tiles]; allocated for the minimum tile width, kTileDim
  float* row_scales;     // [GEMM_M]
  bf16* exp_logits;      // [GEMM_M, GEMM_N]
  bf16* scaled_x;        // row_scale * x
  bf16* d_x;
  float* losses;
  float soft_cap;
};

}  // namespace kiln
