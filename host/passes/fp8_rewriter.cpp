#include "passes/fp8_rewriter.hpp"

#include "base/error.hpp"
#include "math/fp8.h"

namespace kiln {
namespace {

constexpr i64 kFloatsPerScale = sizeof(Fp8Scale) / sizeof(float);

}  // namespace

Fp8Scales::Fp8Scales(Program& program)
    : update_op_{program.create_tensor("fp8.value_scales", Lifetime::persistent, DType::f32, 0, kFloatsPerScale),
                 program.create_tensor("fp8.gradient_scales", Lifetime::persistent, DType::f32, 0, kFloatsPerScale),
                 program.create_tensor("fp8.verdict", Lifetime::persistent, DType::f32, 1,
                                       sizeof(Fp8ScaleStatus) / sizeof(float))} {}

Tensor Fp8Scales::get_or_create_scale(Program& program, const std::string& tensor_name, DType format) {
  Tensor& scale = scales_by_name_[tensor_name];
  if (scale) return scale;
  Tensor& scale_table = format == DType::e4m3 ? update_op_.forward_scales : update_op_.gradient_scales;
  scale = scale_table.slice_rows(scale_table.row_count++, 1);
  program.buffers[scale_table.buffer_index].bytes = scale_table.get_size_bytes();
  return scale;
}

Gemm Fp8GemmRewriter::rewrite_gemm(const std::string& label, Gemm op) {
  const Fp8Copy& a = get_or_create_copy(label, op.a);
  const Fp8Copy& b = get_or_create_copy(label, op.b);
  op.a = op.a_transposed ? a.transposed : a.row_major;
  op.b = op.b_transposed ? b.row_major : b.transposed;
  op.a_scale = a.scale;
  op.b_scale = b.scale;
  op.a_transposed = false;
  op.b_transposed = true;
  return op;
}

const Fp8Copy& Fp8GemmRewriter::get_or_create_copy(const std::string& label, const Tensor& tensor) {
  Fp8Copy& copy = copies_[{tensor.buffer_index, tensor.offset}];
  if (copy) return copy;
  if (tensor.column_count % kFp8RowAlignment != 0) {
    throw_invalid_input(
        "--precision fp8 requires n_embd and n_inner to be multiples of {}, but {} has a dimension of {}; use another "
        "--precision",
        kFp8RowAlignment, label, tensor.column_count);
  }
  if (program_.buffers[tensor.buffer_index].lifetime == Lifetime::persistent) {
    copy = create_copy(label + ".weight", tensor, DType::e4m3);
    program_.record_op(label, QuantizeFp8{tensor, copy});
    return copy;
  }
  std::vector<OpNode>& nodes = program_.graphs.back().nodes;
  for (auto node = nodes.rbegin(); node != nodes.rend() && !copy; ++node) {
    const auto rewrite_producer = [&]<class T>(T producer) {
      if constexpr (requires { get_gemm_input(producer); }) {
        const GemmInput input = get_gemm_input(producer);
        if (input.tensor.buffer_index != tensor.buffer_index) return;
        copy = create_copy(node->label + "." + std::string(T::name), tensor,
                           input.is_gradient ? DType::e5m2 : DType::e4m3);
        if (!input.has_other_readers) input.tensor.buffer_index = Tensor::kInWorkspace;
        node->op = WithFp8<T>{producer, copy};
      }
    };
    std::visit(rewrite_producer, node->op);
  }
  if (!copy) throw_runtime_error("{}: no op that produces this GEMM operand supports FP8 output", label);
  return copy;
}

Fp8Copy Fp8GemmRewriter::create_copy(const std::string& tensor_name, const Tensor& tensor, DType format) {
  return {
      program_.create_tensor(tensor_name + ".fp8", Lifetime::temporary, format, tensor.row_count, tensor.column_count),
      program_.create_tensor(tensor_name + ".fp8^T", Lifetime::temporary, format, tensor.column_count,
                             round_up(tensor.row_count, kFp8RowAlignment)),
      scales_.get_or_create_scale(program_, tensor_name, format)};
}

}  // namespace kiln
