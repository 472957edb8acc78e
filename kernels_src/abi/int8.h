// The arguments of the int8 kernels in quantize/.
#pragma once

#include "abi/common.h"

namespace kiln {

/// The mean and standard deviation with which a column of weights is standardized before quantization.
struct ColumnStats {
  float mean = 0;
  float stddev = 1;

  [[nodiscard]] float standardize(float weight) const { return (weight - mean) / stddev; }
  [[nodiscard]] float destandardize(float standardized) const { return standardized * stddev + mean; }
};

struct ColumnStatsArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"quantize/column_stats.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of weights (e.g. 4000)
      "COLUMN_COUNT",  // columns of weights (e.g. 768)
  };
#endif
  const float* weights;       // [ROW_COUNT, COLUMN_COUNT]
  ColumnStats* column_stats;  // [COLUMN_COUNT]
};

struct QuantizeInt8Args {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"quantize/quantize_int8.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of weights (e.g. 4000)
      "COLUMN_COUNT",  // columns of weights (e.g. 768)
  };
#endif
  float* weights;                   // [ROW_COUNT, COLUMN_COUNT]
  const ColumnStats* column_stats;  // [COLUMN_COUNT], optional
  i8* quantized;                    // [ROW_COUNT, COLUMN_COUNT]
  float* scales;                    // [ROW_COUNT]
};

struct ScaleInputsArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"quantize/scale_inputs.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of x (e.g. 4000)
      "COLUMN_COUNT",  // columns of x (e.g. 768)
  };
#endif
  const Element* x;                 // [ROW_COUNT, COLUMN_COUNT]
  const ColumnStats* column_stats;  // [COLUMN_COUNT]
  Element* out;                     // [ROW_COUNT, COLUMN_COUNT]
  float* row_offsets;               // [ROW_COUNT]
};

}  // namespace kiln
