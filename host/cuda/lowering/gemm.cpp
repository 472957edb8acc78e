#include "abi/activation.h"
#include "abi/loss.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

std::vector<Constant> make_activation_constants(const Tensor& out, Activation activation) {
  return {
      {"ROW_COUNT", out.row_count}, {"COLUMN_COUNT", out.column_count}, {"ACTIVATION", static_cast<i64>(activation)}};
}

}  // namespace

std::vector<Constant> make_gemm_constants(const Gemm& op, std::vector<Constant> constants) {
  constants.insert(constants.end(),
                   {{"GEMM_M", op.out.row_count}, {"GEMM_N", op.out.column_count}, {"GEMM_K", op.get_k()}});
  return constants;
}

void lower_cublaslt_gemm(const Gemm& op, Lowering& builder) { builder.add_cublaslt_gemm(op); }

void lower_gemm(const Gemm& op, GemmLowering gemm_lowering, Lowering& builder) {
  const bool is_weight_gradient = op.a_scale ? op.out.dtype == DType::f32 : op.a_transposed;
  if (is_weight_gradient) builder.move_to_side_stream({op.out}, op.get_k());
  gemm_lowering(op, builder);
}

// The activation is a separate kernel: cuBLASLt's epilogues support only the tanh approximation of GELU, and its
// backward epilogue with a bias gradient is slower than an elementwise kernel.
void lower_unfused_gemm_bias_act(const GemmBiasAct& op, GemmLowering gemm_lowering, Lowering& builder) {
  const Tensor& x = op.gemm.out;
  gemm_lowering(op.gemm, builder);
  builder.add_kernel("activation/activation_forward.cu", x.dtype, make_activation_constants(x, op.activation),
                     ActivationArgs{.x = builder.get_pointer(x), .derivative = builder.get_pointer(op.derivative)});
}

void lower_unfused_gemm_bias_act_backward(const GemmBiasActBackward& op, GemmLowering gemm_lowering,
                                          Lowering& builder) {
  gemm_lowering(op.gemm, builder);
  const PartialSums sums(builder, {op.d_bias}, get_column_reduction_partial_count(op.derivative, builder.get_target()));
  builder.add_kernel("activation/activation_backward.cu", op.derivative.dtype,
                     {{"ROW_COUNT", op.derivative.row_count},
                      {"COLUMN_COUNT", op.derivative.column_count},
                      {"PARTIAL_COUNT", sums.partial_count}},
                     ActivationBackwardArgs{.derivative = builder.get_pointer(op.derivative),
                                            .gradient = builder.get_pointer(op.gemm.out),
                                            .partials = sums.partials});
  sums.launch_final_reduction(builder, op.accumulate_bias, op.derivative.row_count);
}

void lower_gated_activation(const GatedActivation& op, Lowering& builder) {
  builder.add_kernel("activation/gated_activation_forward.cu", op.x.dtype,
                     make_activation_constants(op.out, op.activation),
                     GatedActivationArgs{.x = builder.get_pointer(op.x), .out = builder.get_pointer(op.out)});
}

void lower_gated_activation_backward(const GatedActivationBackward& op, Lowering& builder) {
  builder.add_kernel(
      "activation/gated_activation_backward.cu", op.x.dtype, make_activation_constants(op.d_out, op.activation),
      GatedActivationBackwardArgs{
          .x = builder.get_pointer(op.x), .d_out = builder.get_pointer(op.d_out), .d_x = builder.get_pointer(op.d_x)});
  lower_bias_gradient(op.d_x, op.d_bias, op.accumulate_bias, builder);
}

void lower_center_lm_head(const CenterLmHead& op, Lowering& builder) {
  builder.move_to_side_stream({op.destination}, 0);
  builder.add_kernel(
      "loss/center_lm_head.cu", op.destination.dtype,
      {{"ROW_COUNT", op.destination.row_count},
       {"COLUMN_COUNT", op.destination.column_count},
       {"VOCAB_SIZE", op.vocab_size},
       {"MEAN_ROW_COUNT", op.get_mean_row_count()}},
      CenterLmHeadArgs{.source = builder.get_pointer(op.source), .destination = builder.get_pointer(op.destination)});
}

void lower_soft_cap(const SoftCap& op, Lowering& builder) {
  builder.add_kernel("loss/soft_cap.cu", DType::f32,
                     {{"ROW_COUNT", op.logits.row_count}, {"COLUMN_COUNT", op.logits.column_count}},
                     SoftCapArgs{.logits = builder.get_pointer(op.logits), .cap = op.cap});
}

// Logits are fp32 even if d_logits is bf16: pretrained logits are near -100, where the bf16 spacing is 0.5.
void lower_unfused_linear_cross_entropy(const LinearCrossEntropy& op, GemmLowering gemm_lowering, Lowering& builder) {
  constexpr i64 kMaxChunkRows = 2048;
  const i64 padded_vocab_size = op.lm_head.row_count;
  const bool is_low_precision = op.x.dtype != DType::f32;
  const Tensor logits = builder.allocate_temporary(
      DType::f32, is_low_precision ? std::min(op.x.row_count, kMaxChunkRows) : op.x.row_count, padded_vocab_size);
  const Tensor d_logits = !op.state          ? Tensor{}
                          : is_low_precision ? builder.allocate_temporary(op.x.dtype, op.x.row_count, padded_vocab_size)
                                             : logits;
  for (i64 row_begin = 0; row_begin < op.x.row_count; row_begin += logits.row_count) {
    const i64 row_count = std::min(logits.row_count, op.x.row_count - row_begin);
    gemm_lowering(op.make_logits_gemm(op.x.slice_rows(row_begin, row_count), logits.slice_rows(0, row_count)), builder);
    builder.add_kernel("loss/cross_entropy.cu", op.x.dtype,
                       {{"ROW_COUNT", row_count},
                        {"COLUMN_COUNT", padded_vocab_size},
                        {"VOCAB_SIZE", op.vocab_size},
                        {"HAS_SOFT_CAP", op.cap > 0 ? 1 : 0}},
                       CrossEntropyArgs{.logits = builder.get_pointer(logits),
                                        .targets = builder.get_pointer(op.targets.slice_rows(row_begin, row_count)),
                                        .losses = builder.get_pointer(op.losses.slice_rows(row_begin, row_count)),
                                        .d_logits = builder.get_pointer(d_logits.slice_rows(row_begin, row_count)),
                                        .state = builder.get_pointer(op.state),
                                        .cap = op.cap});
  }
  if (!op.state) return;
  gemm_lowering(op.make_d_x_gemm(d_logits), builder);
  builder.move_to_side_stream({op.d_lm_head}, op.x.row_count);
  gemm_lowering(op.make_d_lm_head_gemm(d_logits, op.x), builder);
}

}  // namespace kiln::cuda
