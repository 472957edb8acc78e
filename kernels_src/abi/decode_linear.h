// The arguments of the kernels in decode_linear/.
#pragma once

#include "abi/common.h"

namespace kiln {

struct DecodeLinearArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"decode_linear/decode_linear_gemv.cu",
                                                 "decode_linear/decode_linear_mma.cu",
                                                 "decode_linear/decode_linear_simt.cu"};
  static constexpr const char* kConstants[] = {
      "GEMM_M",           // rows of out (e.g. 4000)
      "GEMM_N",           // columns of out (e.g. 3072)
      "GEMM_K",           // length of the reduction dimension (e.g. 768)
      "HAS_NORM",         // whether x is normalized first (e.g. 1)
      "SUBTRACT_MEAN",    // 1 for LayerNorm, 0 for RMSNorm (e.g. 1)
      "HAS_NORM_BIAS",    // whether norm_bias is present (e.g. 1)
      "INT8_WEIGHTS",     // whether weights is int8, with one scale per output column (e.g. 1)
      "HAS_ROW_OFFSETS",  // whether row_offsets is present (e.g. 1)
      "HAS_BIAS",         // whether bias is present (e.g. 1)
      "ACTIVATION",       // a value of Activation (e.g. 0)
      "HAS_RESIDUAL",     // whether residual is present (e.g. 1)
      "FP32_OUTPUT",      // whether out is float instead of Element (e.g. 0)
      "MAX_SMEM_KIB",     // shared memory available to one block (e.g. 227)
  };
#endif
  const Element* x;                      // [GEMM_M, GEMM_K]
  const float *norm_weight, *norm_bias;  // [GEMM_K], if HAS_NORM
  const void* weights;                   // [GEMM_N, GEMM_K]: i8 if INT8_WEIGHTS, else Element
  const float* scales;                   // [GEMM_N], if INT8_WEIGHTS
  const float* row_offsets;              // [GEMM_M], if HAS_ROW_OFFSETS
  const Element* bias;                   // [GEMM_N], if HAS_BIAS
  const Element* residual;               // [GEMM_M, GEMM_N], if HAS_RESIDUAL
  void* out;                             // [GEMM_M, GEMM_N]: float if FP32_OUTPUT, else Element
  float epsilon;
};

}  // namespace kiln
