// The FP8 formats, the layout of FP8 matrices and of their scales, and the arguments of the FP8 kernels in quantize/.
#pragma once

#include "abi/common.h"

namespace kiln {

/// Activations and weights use e4m3, and gradients use e5m2. Kernels receive the value as the constant FP8_FORMAT.
enum class Fp8Format { none, e4m3, e5m2 };

/// Tensor cores require K-major FP8 operands, so each matrix has a row-major and a transposed copy. Each row of the
/// transposed copy is padded with zeros to a multiple of this length.
constexpr int kFp8RowAlignment = 32;

/// Within a row of either copy, each group of 16 elements is stored in the order 0, 8, 1, 9, ..., which matches the
/// tensor core accumulator layout. A permutation along K does not affect a GEMM if both operands use it.
constexpr int kFp8InterleaveSize = 16;
constexpr i64 get_fp8_interleaved_index(i64 index) {
  return index - index % kFp8InterleaveSize + index % 8 * 2 + index / 8 % 2;
}

struct Fp8Scale {
  float scale_inv;     // 1 / scale; must be the first member, where cuBLASLt reads it
  float scale;         // stored = value * scale
  float amax_history;  // a decaying maximum of the amax of recent steps
  float amax;          // the maximum absolute value so far in this step
};

/// The numbers of tensors whose scale was too large or too small in a step. Stored as floats, like all program outputs.
struct Fp8ScaleStatus {
  float saturated_count, underflow_count;
};

/// The destination of a kernel that writes FP8.
struct Fp8Output {
  u8* row_major;
  u8* transposed;
  Fp8Scale* scale;
};

struct QuantizeFp8Args {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"quantize/quantize_fp8.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of values (e.g. 4000)
      "COLUMN_COUNT",  // columns of values (e.g. 768)
      "FP8_FORMAT",    // the Fp8Format of fp8 (e.g. 1)
  };
#endif
  const bf16* values;
  Fp8Output fp8;
};

struct UpdateFp8ScalesArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"quantize/update_fp8_scales.cu"};
  static constexpr const char* kConstants[] = {
      "FORWARD_SCALE_COUNT",   // number of e4m3 tensors (e.g. 96)
      "GRADIENT_SCALE_COUNT",  // number of e5m2 tensors (e.g. 48)
  };
#endif
  Fp8Scale* forward_scales;   // [FORWARD_SCALE_COUNT], of the e4m3 tensors
  Fp8Scale* gradient_scales;  // [GRADIENT_SCALE_COUNT], of the e5m2 tensors
  Fp8ScaleStatus* status;
};

}  // namespace kiln
