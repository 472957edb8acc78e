#include "abi/one_bit.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {

void lower_collective(const Collective& op, Lowering& builder) { builder.add_collective(op); }

void lower_one_bit_compress(const OneBitCompress& op, Lowering& builder) {
  builder.add_kernel("comm/one_bit_compress.cu", DType::f32,
                     {{"ROW_COUNT", op.values.row_count}, {"COLUMN_COUNT", op.values.column_count}},
                     OneBitCompressArgs{.values = builder.get_pointer(op.values),
                                        .error_feedback = builder.get_pointer(op.error_feedback),
                                        .codes = builder.get_pointer(op.codes)});
}

void lower_one_bit_decompress(const OneBitDecompress& op, Lowering& builder) {
  builder.add_kernel(
      "comm/one_bit_decompress.cu", DType::f32,
      {{"ROW_COUNT", op.values.row_count},
       {"COLUMN_COUNT", op.values.column_count},
       {"PARTIAL_COUNT", op.get_partial_count()}},
      OneBitDecompressArgs{.codes = builder.get_pointer(op.codes), .values = builder.get_pointer(op.values)});
}

}  // namespace kiln::cuda
