// The arguments of the kernels in optimizer/.
#pragma once

#include "abi/common.h"

namespace kiln {

struct InitNormalArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/init_normal.cu"};
  static constexpr const char* kConstants[] = {
      "FP8_FORMAT",  // the Fp8Format of values (e.g. 1)
  };
#endif
  void* values;  // FP8 if FP8_FORMAT is nonzero, else Element
  i64 element_count;
  u64 rng_key;
  float mean, stddev;
};

struct CastArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/cast.cu"};
  static constexpr const char* kConstants[] = {
      "FROM_BF16",  // whether source is bf16 instead of fp32 (e.g. 0)
  };
#endif
  const void* source;
  Element* destination;
  i64 element_count;
};

struct AdamWArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/adamw.cu"};
  static constexpr const char* kConstants[] = {
      "ELEMENT_COUNT",  // number of weights (e.g. 4096)
  };
#endif
  float* weights;
  Element* compute_weights;  // optional: a copy of weights in the compute dtype
  const float* gradients;
  float* exp_avg;
  float* exp_avg_sq;
  const float* grad_norm_squared;
  const StepState* state;
  bool use_weight_decay;
};

struct MuonDirectionArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/muon_momentum.cu", "optimizer/muon_normalize.cu"};
  static constexpr const char* kConstants[] = {
      "MATRIX_COUNT",   // number of contiguous matrices (e.g. 3)
      "ELEMENT_COUNT",  // elements per matrix (e.g. 4096)
      "PARTIAL_COUNT",  // blocks per matrix (e.g. 100)
  };
#endif
  const float* gradients;
  float* momentum;
  Element* direction;
  float* partials;  // workspace: [MATRIX_COUNT, PARTIAL_COUNT] partial sums of squares
  const float* grad_norm_squared;
  const StepState* state;
};

struct MuonStepArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/muon_step.cu"};
  static constexpr const char* kConstants[] = {
      "MATRIX_COUNT",   // number of contiguous matrices (e.g. 3)
      "ELEMENT_COUNT",  // elements per matrix (e.g. 4096)
      "PARTIAL_COUNT",  // blocks per matrix (e.g. 100)
  };
#endif
  const Element* direction;
  float* weights;
  Element* compute_weights;  // optional: a copy of weights in the compute dtype
  const float* grad_norm_squared;
  const StepState* state;
  float lr_scale;
};

struct EmaUpdateArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"optimizer/ema_update.cu"};
  static constexpr const char* kConstants[] = {
      "ELEMENT_COUNT",  // number of weights (e.g. 4096)
  };
#endif
  const float* weights;
  float* ema;
  const float* ema_update_rate;
};

}  // namespace kiln
