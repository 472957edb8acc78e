#include "abi/reduce.h"

#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {

PartialSums::PartialSums(Lowering& builder, std::vector<Tensor> outputs, i64 partial_count)
    : outputs(std::move(outputs)),
      partial_count(partial_count),
      partials(this->outputs[0] ? builder.allocate_float_workspace(partial_count * std::ssize(this->outputs) *
                                                                   this->outputs[0].size())
                                : nullptr) {}

void PartialSums::launch_final_reduction(Lowering& builder, bool accumulate) const {
  SumPartialsArgs args{.partials = partials, .accumulate = accumulate};
  for (size_t i = 0; i < outputs.size(); ++i) args.outputs[i] = builder.get_pointer(outputs[i]);
  builder.add_kernel(
      "reduce/sum_partials.cu", DType::f32,
      {{"PARTIAL_COUNT", partial_count}, {"OUTPUT_COUNT", std::ssize(outputs)}, {"COLUMN_COUNT", outputs[0].size()}},
      args);
}

void PartialSums::launch_final_reduction(Lowering& builder, bool accumulate, i64 token_count) const {
  if (!outputs[0]) return;
  builder.move_to_side_stream(outputs, token_count);
  launch_final_reduction(builder, accumulate);
}

i64 get_column_reduction_partial_count(const Tensor& x, const Target& target) {
  const i64 column_tile_count = ceil_div(x.column_count * get_element_bytes(x.dtype), 512);
  return std::clamp<i64>(i64{16} * target.sm_count / column_tile_count, 1, ceil_div(x.row_count, 32));
}

void lower_bias_gradient(const Tensor& d_out, const Tensor& d_bias, bool accumulate, Lowering& builder) {
  if (!d_bias) return;
  const PartialSums sums(builder, {d_bias}, get_column_reduction_partial_count(d_out, builder.get_target()));
  builder.add_kernel(
      "reduce/sum_columns.cu", d_out.dtype,
      {{"ROW_COUNT", d_out.row_count}, {"COLUMN_COUNT", d_out.column_count}, {"PARTIAL_COUNT", sums.partial_count}},
      SumColumnsArgs{.x = builder.get_pointer(d_out), .partials = sums.partials});
  sums.launch_final_reduction(builder, accumulate, d_out.row_count);
}

void lower_sum(const Sum& op, Lowering& builder) {
  const PartialSums sums(builder, {op.total}, i64{4} * builder.get_target().sm_count);
  builder.add_kernel("reduce/sum_values.cu", DType::f32, {{"PARTIAL_COUNT", sums.partial_count}},
                     SumValuesArgs{.values = builder.get_pointer(op.values),
                                   .partials = sums.partials,
                                   .element_count = op.values.size(),
                                   .sum_squares = op.sum_squares});
  sums.launch_final_reduction(builder, op.accumulate);
}

}  // namespace kiln::cuda
