// The arguments of the kernels in gemm/.
#pragma once

#include "abi/tensor_map.h"

namespace kiln {

/// M and N extent of a thread block's output tile in the 3xTF32 GEMM (fp32 on tensor cores).
constexpr int kTf32TileDim = 128;

struct GemmTf32x3Args {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"gemm/gemm_tf32x3.cu"};
  static constexpr const char* kConstants[] = {
      "GEMM_M",        // rows of out (e.g. 4000)
      "GEMM_N",        // columns of out (e.g. 3072)
      "GEMM_K",        // length of the reduction dimension (e.g. 768)
      "A_TRANSPOSED",  // whether a is [GEMM_K, GEMM_M] (e.g. 0)
      "B_TRANSPOSED",  // whether b is [GEMM_N, GEMM_K] (e.g. 1)
      "HAS_BIAS",      // whether bias is present (e.g. 1)
      "HAS_C",         // whether c is present (e.g. 1)
      "SPLIT_K",       // number of partitions of the reduction dimension (e.g. 2)
  };
#endif
  const float* a;
  const float* b;
  const float* bias;  // optional
  const float* c;     // optional; may alias `out`
  float* partials;    // [SPLIT_K, GEMM_M, GEMM_N] workspace; equal to `out` if SPLIT_K is 1
  float* out;
};

/// The kernel sums the SPLIT_K slices of `partials` into `out`.
struct SplitKReduceArgs : GemmTf32x3Args {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"gemm/split_k_reduce.cu"};
  static constexpr const char* kConstants[] = {
      "ELEMENT_COUNT",  // elements of out, a multiple of 4 (e.g. 4096)
      "SPLIT_K",        // number of partitions of the reduction dimension (e.g. 2)
  };
#endif
};

struct Sm90GemmBiasActArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"gemm/sm90_gemm_bias_act_forward.cu"};
  static constexpr const char* kConstants[] = {
      "GEMM_M",           // rows of out (e.g. 4000)
      "GEMM_N",           // columns of out (e.g. 3072)
      "GEMM_K",           // length of the reduction dimension (e.g. 768)
      "ACTIVATION",       // a value of Activation (e.g. 0)
      "HAS_BIAS",         // whether bias is present (e.g. 1)
      "SAVE_DERIVATIVE",  // whether derivative is stored (e.g. 1)
      "FP8_FORMAT",       // the Fp8Format of out; if nonzero, A and B are also FP8 (e.g. 1)
  };
#endif
  GemmOperands operands;
  OutputTensorMaps out;
  TensorMap16x64 derivative;
  const bf16* bias;
};

struct Sm90GemmBiasActBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"gemm/sm90_gemm_bias_act_backward.cu"};
  static constexpr const char* kConstants[] = {
      "GEMM_M",      // rows of out (e.g. 4000)
      "GEMM_N",      // columns of out (e.g. 3072)
      "GEMM_K",      // length of the reduction dimension (e.g. 768)
      "HAS_BIAS",    // whether d_bias_partials is written (e.g. 1)
      "FP8_FORMAT",  // the Fp8Format of out; if nonzero, A and B are also FP8 (e.g. 1)
  };
#endif
  GemmOperands operands;
  OutputTensorMaps out;
  TensorMap16x64 derivative;
  float* d_bias_partials;  // [4 * ceil(GEMM_M / kGemmTileM), GEMM_N]: partial column sums of out
};

}  // namespace kiln
