// The size of a 1-bit code, and the arguments of the kernels in comm/. math/one_bit.h describes the encoding.
#pragma once

#include "abi/common.h"

namespace kiln {

constexpr int kBitsPerCodeWord = 32;

constexpr i64 count_code_words(i64 element_count) { return 1 + element_count / kBitsPerCodeWord; }

struct OneBitCompressArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"comm/one_bit_compress.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of values (e.g. 4000)
      "COLUMN_COUNT",  // columns of values (e.g. 768)
  };
#endif
  const float* values;
  float* error_feedback;
  u32* codes;
};

struct OneBitDecompressArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"comm/one_bit_decompress.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",      // rows of values (e.g. 4000)
      "COLUMN_COUNT",   // columns of values (e.g. 768)
      "PARTIAL_COUNT",  // number of encoded matrices that are summed (e.g. 100)
  };
#endif
  const u32* codes;
  float* values;
};

}  // namespace kiln
