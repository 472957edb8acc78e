// The arguments of the kernels in reduce/.
#pragma once

#include "abi/common.h"

namespace kiln {

struct SumColumnsArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"reduce/sum_columns.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",      // rows of x (e.g. 4000)
      "COLUMN_COUNT",   // columns of x (e.g. 768)
      "PARTIAL_COUNT",  // partial sums per column (e.g. 100)
  };
#endif
  const Element* x;
  float* partials;  // [PARTIAL_COUNT, COLUMN_COUNT]
};

struct SumValuesArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"reduce/sum_values.cu"};
  static constexpr const char* kConstants[] = {
      "PARTIAL_COUNT",  // number of partial sums (e.g. 100)
  };
#endif
  const float* values;
  float* partials;  // [PARTIAL_COUNT]
  i64 element_count;
  bool sum_squares;
};

struct SumPartialsArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"reduce/sum_partials.cu"};
  static constexpr const char* kConstants[] = {
      "PARTIAL_COUNT",  // partial sums per column (e.g. 100)
      "OUTPUT_COUNT",   // number of outputs, at most 3 (e.g. 3)
      "COLUMN_COUNT",   // elements per output (e.g. 768)
  };
#endif
  const float* partials;  // [PARTIAL_COUNT, OUTPUT_COUNT, COLUMN_COUNT]
  float* outputs[3];      // each optional
  bool accumulate;
};

struct ChecksumArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"reduce/checksum.cu"};
#endif
  const u16* words;
  i64 word_count;
  unsigned long long* total;
};

}  // namespace kiln
