#include "abi/fp8.h"

#include "base/fp8.hpp"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {

Fp8Output make_fp8_output(const Fp8Copy& fp8_copy, Lowering& builder) {
  return {builder.get_pointer(fp8_copy.row_major), builder.get_pointer(fp8_copy.transposed),
          builder.get_pointer(fp8_copy.scale)};
}

Constant make_fp8_constant(DType dtype) { return {"FP8_FORMAT", static_cast<i64>(get_fp8_format(dtype))}; }

Constant make_fp8_constant(const Fp8Copy& fp8_copy) { return make_fp8_constant(fp8_copy.row_major.dtype); }

void lower_quantize_fp8(const QuantizeFp8& op, Lowering& builder) {
  builder.add_kernel(
      "quantize/quantize_fp8.cu", op.values.dtype,
      {{"ROW_COUNT", op.values.row_count}, {"COLUMN_COUNT", op.values.column_count}, make_fp8_constant(op.fp8)},
      QuantizeFp8Args{builder.get_pointer(op.values), make_fp8_output(op.fp8, builder)});
}

void lower_update_fp8_scales(const UpdateFp8Scales& op, Lowering& builder) {
  builder.add_kernel(
      "quantize/update_fp8_scales.cu", DType::f32,
      {{"FORWARD_SCALE_COUNT", op.forward_scales.row_count}, {"GRADIENT_SCALE_COUNT", op.gradient_scales.row_count}},
      UpdateFp8ScalesArgs{builder.get_pointer(op.forward_scales), builder.get_pointer(op.gradient_scales),
                          builder.get_pointer(op.status)});
}

}  // namespace kiln::cuda
