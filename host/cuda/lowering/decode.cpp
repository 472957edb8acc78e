#include <fmt/format.h>

#include "abi/decode_linear.h"
#include "abi/int8.h"
#include "abi/sampling.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

std::vector<Constant> make_shape_constants(const Tensor& matrix) {
  return {{"ROW_COUNT", matrix.row_count}, {"COLUMN_COUNT", matrix.column_count}};
}

void launch_decode_linear(const char* source, const DecodeLinear& op, Lowering& builder) {
  builder.add_kernel(
      source, op.x.dtype,
      {{"GEMM_M", op.out.row_count},
       {"GEMM_N", op.out.column_count},
       {"GEMM_K", op.get_k()},
       {"HAS_NORM", op.norm_weight ? 1 : 0},
       {"SUBTRACT_MEAN", op.subtract_mean ? 1 : 0},
       {"HAS_NORM_BIAS", op.norm_bias ? 1 : 0},
       {"INT8_WEIGHTS", op.scales ? 1 : 0},
       {"HAS_ROW_OFFSETS", op.row_offsets ? 1 : 0},
       {"HAS_BIAS", op.bias ? 1 : 0},
       {"ACTIVATION", static_cast<i64>(op.activation)},
       {"HAS_RESIDUAL", op.residual ? 1 : 0},
       {"FP32_OUTPUT", op.out.dtype == DType::f32 ? 1 : 0},
       {"MAX_SMEM_KIB", builder.get_target().get_max_smem_kib()}},
      DecodeLinearArgs{.x = builder.get_pointer(op.x),
                       .norm_weight = builder.get_pointer(op.norm_weight),
                       .norm_bias = builder.get_pointer(op.norm_bias),
                       .weights = builder.get_untyped_pointer(op.weights, {op.scales ? DType::i8 : op.x.dtype}),
                       .scales = builder.get_pointer(op.scales),
                       .row_offsets = builder.get_pointer(op.row_offsets),
                       .bias = builder.get_pointer(op.bias),
                       .residual = builder.get_pointer(op.residual),
                       .out = builder.get_untyped_pointer(op.out, {DType::f32, op.x.dtype}),
                       .epsilon = op.epsilon});
}

}  // namespace

std::string check_gemv_decode_linear_support(const DecodeLinear& op, const Target& target) {
  if (target.sm < 90) return "requires sm_90 or later";
  if (op.x.dtype != DType::bf16 || op.out.row_count != 1)
    return fmt::format("requires bf16 and M = 1; got {} and M = {}", get_name(op.x.dtype), op.out.row_count);
  // A warp holds up to 2048 elements of x in registers. Four warps can split a larger K, but not with a fused norm.
  const i64 k_split_count = op.get_k() > 2048 && !op.norm_weight ? 4 : 1;
  if (op.get_k() > 2048 * k_split_count || op.out.column_count > 2048 * i64{target.sm_count})
    return fmt::format("requires K <= 8192 (2048 with a fused norm) and N <= 2048 * SM count; got K = {} and N = {}",
                       op.get_k(), op.out.column_count);
  if (op.get_k() % (16 * k_split_count) == 0) return {};
  return fmt::format("requires K to be a multiple of 16 (of 64 if K > 2048); got K = {}", op.get_k());
}

void lower_gemv_decode_linear(const DecodeLinear& op, Lowering& builder) {
  launch_decode_linear("decode_linear/decode_linear_gemv.cu", op, builder);
}

std::string check_mma_decode_linear_support(const DecodeLinear& op, const Target& target) {
  if (op.x.dtype != DType::bf16) return "requires bf16";
  if (op.get_k() % 32 != 0 || op.out.column_count % 8 != 0)
    return fmt::format("requires K to be a multiple of 32 and N a multiple of 8; got K = {} and N = {}", op.get_k(),
                       op.out.column_count);
  // A block holds 8 rows of x in registers, and 8 weight rows plus the norm's weight and bias in shared memory.
  const i64 smem_bytes = round_up(op.get_k(), 512) * (op.norm_weight ? 24 : 16) + 8192;
  if (op.get_k() <= (op.norm_weight ? 4096 : 8192) && smem_bytes <= 1024 * target.get_max_smem_kib()) return {};
  return fmt::format(
      "requires K <= 8192 (4096 with a fused norm) and enough shared memory for 8 weight rows; got K = {}", op.get_k());
}

void lower_mma_decode_linear(const DecodeLinear& op, Lowering& builder) {
  launch_decode_linear("decode_linear/decode_linear_mma.cu", op, builder);
}

void lower_simt_decode_linear(const DecodeLinear& op, Lowering& builder) {
  launch_decode_linear("decode_linear/decode_linear_simt.cu", op, builder);
}

void lower_repetition_penalty(const RepetitionPenalty& op, Lowering& builder) {
  std::vector<Constant> constants = make_shape_constants(op.logits);
  constants.emplace_back("MAX_SEQ_LEN", op.sequences.column_count - 1);
  builder.add_kernel("sampling/repetition_penalty.cu", DType::f32, constants,
                     RepetitionPenaltyArgs{.sequences = builder.get_pointer(op.sequences),
                                           .positions = builder.get_pointer(op.positions),
                                           .logits = builder.get_pointer(op.logits),
                                           .penalized_logits = builder.allocate_float_workspace(op.sequences.size()),
                                           .penalty = op.penalty});
}

void lower_sample_token(const SampleToken& op, Lowering& builder) {
  std::vector<Constant> constants = make_shape_constants(op.logits);
  constants.insert(constants.end(), {{"VOCAB_SIZE", op.sampled_vocab_size},
                                     {"MAX_SEQ_LEN", op.sequences.column_count - 1},
                                     {"CLUSTER_SIZE", builder.get_target().get_max_cluster_size()}});
  builder.add_kernel(
      "sampling/sample.cu", DType::f32, constants,
      SampleTokenArgs{.logits = builder.get_pointer(op.logits),
                      .rng_keys = builder.get_pointer(op.rng_keys),
                      .max_positions = builder.get_pointer(op.max_positions),
                      .tokens = builder.get_pointer(op.tokens),
                      .positions = builder.get_pointer(op.positions),
                      .sequences = builder.get_pointer(op.sequences),
                      .inverse_temperature = op.settings.get_inverse_temperature(),
                      .top_k = op.settings.top_k < op.sampled_vocab_size ? static_cast<i32>(op.settings.top_k) : 0,
                      .top_p = static_cast<float>(op.settings.top_p)});
}

void lower_column_stats(const ComputeColumnStats& op, Lowering& builder) {
  builder.add_kernel("quantize/column_stats.cu", DType::f32, make_shape_constants(op.weights),
                     ColumnStatsArgs{.weights = builder.get_pointer(op.weights),
                                     .column_stats = builder.get_pointer(op.column_stats)});
}

void lower_quantize_int8(const QuantizeInt8& op, Lowering& builder) {
  builder.add_kernel("quantize/quantize_int8.cu", DType::f32, make_shape_constants(op.weights),
                     QuantizeInt8Args{.weights = builder.get_pointer(op.weights),
                                      .column_stats = builder.get_pointer(op.column_stats),
                                      .quantized = builder.get_pointer(op.quantized),
                                      .scales = builder.get_pointer(op.scales)});
}

void lower_scale_inputs(const ScaleInputs& op, Lowering& builder) {
  builder.add_kernel("quantize/scale_inputs.cu", op.x.dtype, make_shape_constants(op.x),
                     ScaleInputsArgs{.x = builder.get_pointer(op.x),
                                     .column_stats = builder.get_pointer(op.column_stats),
                                     .out = builder.get_pointer(op.out),
                                     .row_offsets = builder.get_pointer(op.row_offsets)});
}

}  // namespace kiln::cuda
