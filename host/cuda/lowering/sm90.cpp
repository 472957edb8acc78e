// The sm_90 variants, which use wgmma and TMA.
#include <fmt/format.h>

#include <array>
#include <bit>

#include "abi/gemm.h"
#include "abi/loss.h"
#include "abi/sm90_attention.h"
#include "cuda/libraries/driver.hpp"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

/// Describes a 3D tensor, and converts implicitly to the TensorMap type of a field in a kernel's argument struct.
struct TensorMapBuilder {
  void* address;
  i64 element_bytes;
  std::array<i64, 3> sizes;    // column count, rows per sequence, batch size
  std::array<i64, 2> strides;  // row stride and sequence stride, in bytes

  template <int kBoxRows, int kBoxRowBytes>
  operator TensorMap<kBoxRows, kBoxRowBytes>() const {  // NOLINT(google-explicit-constructor)
    if (address == nullptr) return {};
    const cuuint32_t box_dims[] = {kTileDim, kBoxRows, 1};
    const cuuint32_t element_strides[] = {1, 1, 1};
    constexpr bool kIsByteElement = kBoxRowBytes == kTileDim;
    auto global_dims = std::bit_cast<std::array<cuuint64_t, 3>>(sizes);
    global_dims[0] = global_dims[0] * element_bytes / (kIsByteElement ? 1 : 2);
    CUtensorMap map;
    get_driver().cuTensorMapEncodeTiled(
        &map, kIsByteElement ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, address,
        global_dims.data(), std::bit_cast<std::array<cuuint64_t, 2>>(strides).data(), box_dims, element_strides,
        CU_TENSOR_MAP_INTERLEAVE_NONE, kIsByteElement ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return std::bit_cast<TensorMap<kBoxRows, kBoxRowBytes>>(map);
  }
};

TensorMapBuilder make_tensor_map(Lowering& builder, const Tensor& tensor, i64 batch_size = 1, bool expect_fp8 = false) {
  const i64 rows_per_sequence = tensor.row_count / batch_size;
  const i64 row_bytes = tensor.column_count * get_element_bytes(tensor.dtype);
  return {builder.get_untyped_pointer(tensor, expect_fp8 ? get_pointee_dtypes<u8>() : get_pointee_dtypes<bf16>()),
          get_element_bytes(tensor.dtype),
          {tensor.column_count, rows_per_sequence, batch_size},
          {row_bytes, rows_per_sequence * row_bytes}};
}

OutputTensorMaps make_output_tensor_maps(Lowering& builder, const Tensor& bf16_output, const Fp8Copy& fp8_copy,
                                         i64 batch_size = 1) {
  const i64 seq_len = fp8_copy.row_major.row_count / batch_size;
  const TensorMapBuilder transposed{builder.get_untyped_pointer(fp8_copy.transposed, get_pointee_dtypes<u8>()),
                                    1,
                                    {seq_len, fp8_copy.row_major.column_count, batch_size},
                                    {fp8_copy.transposed.column_count, seq_len}};
  return {make_tensor_map(builder, bf16_output, batch_size),
          make_tensor_map(builder, fp8_copy.row_major, batch_size, /*expect_fp8=*/true), transposed,
          builder.get_pointer(fp8_copy.scale)};
}

GemmOperands make_gemm_operands(const Gemm& op, Lowering& builder) {
  const bool is_fp8_gemm = static_cast<bool>(op.a_scale);
  return {make_tensor_map(builder, op.a, 1, is_fp8_gemm), make_tensor_map(builder, op.b, 1, is_fp8_gemm),
          builder.get_pointer(op.a_scale), builder.get_pointer(op.b_scale)};
}

std::string check_sm90_bf16_support(DType dtype, const Target& target) {
  if (target.sm != 90) return "requires sm_90";
  return dtype == DType::bf16 ? "" : "requires bf16";
}

/// The TMA store does not write padding rows, and each sequence of the transposed copy must be 16-byte aligned.
std::string check_fp8_copy_support(const Fp8Copy& fp8_copy, i64 batch_size = 1) {
  if (fp8_copy.row_major.row_count % kFp8RowAlignment == 0 &&
      fp8_copy.row_major.row_count / batch_size % kFp8InterleaveSize == 0)
    return {};
  return fmt::format(
      "requires the token count to be a multiple of {} and seq_len a multiple of {}; got {} tokens in {} sequences",
      kFp8RowAlignment, kFp8InterleaveSize, fp8_copy.row_major.row_count, batch_size);
}

std::string check_wgmma_gemm_support(const Gemm& op, const Fp8Copy& fp8_copy, const Target& target) {
  if (std::string unsupported_reason = check_sm90_bf16_support(fp8_copy ? op.out.dtype : op.a.dtype, target);
      !unsupported_reason.empty())
    return unsupported_reason;
  if (op.get_k() % 8 == 0 && op.out.column_count % 8 == 0) return check_fp8_copy_support(fp8_copy);
  return fmt::format("requires K and N to be multiples of 8; got K = {} and N = {}", op.get_k(), op.out.column_count);
}

/// Also used for the forward kernel, which needs neither the QK-norm/RoPE constants nor HAS_BIAS.
std::vector<Constant> make_sm90_attention_constants(const AttentionBackward& op, const Fp8Copy& fp8_copy) {
  std::vector<Constant> constants = make_qk_norm_rope_constants(op.qk_norm_rope, op.forward.get_head_dim());
  constants.insert(constants.end(), {{"HAS_BIAS", op.d_bias ? 1 : 0}, make_fp8_constant(fp8_copy)});
  return make_attention_constants(op.forward, constants);
}

}  // namespace

std::string check_wgmma_gemm_bias_act_support(const GemmBiasAct& op, const Fp8Copy& fp8_copy, const Target& target) {
  return check_wgmma_gemm_support(op.gemm, fp8_copy, target);
}

void lower_wgmma_gemm_bias_act(const GemmBiasAct& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  builder.add_kernel("gemm/sm90_gemm_bias_act_forward.cu", DType::bf16,
                     make_gemm_constants(op.gemm, {{"ACTIVATION", static_cast<i64>(op.activation)},
                                                   {"SAVE_DERIVATIVE", op.derivative ? 1 : 0},
                                                   {"HAS_BIAS", op.gemm.bias ? 1 : 0},
                                                   make_fp8_constant(fp8_copy)}),
                     Sm90GemmBiasActArgs{.operands = make_gemm_operands(op.gemm, builder),
                                         .out = make_output_tensor_maps(builder, op.gemm.out, fp8_copy),
                                         .derivative = make_tensor_map(builder, op.derivative),
                                         .bias = builder.get_pointer(op.gemm.bias)});
}

std::string check_wgmma_gemm_bias_act_backward_support(const GemmBiasActBackward& op, const Fp8Copy& fp8_copy,
                                                       const Target& target) {
  return check_wgmma_gemm_support(op.gemm, fp8_copy, target);
}

void lower_wgmma_gemm_bias_act_backward(const GemmBiasActBackward& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  const PartialSums sums(builder, {op.d_bias}, 4 * ceil_div(op.derivative.row_count, kGemmTileM));
  builder.add_kernel("gemm/sm90_gemm_bias_act_backward.cu", DType::bf16,
                     make_gemm_constants(op.gemm, {{"HAS_BIAS", op.d_bias ? 1 : 0}, make_fp8_constant(fp8_copy)}),
                     Sm90GemmBiasActBackwardArgs{.operands = make_gemm_operands(op.gemm, builder),
                                                 .out = make_output_tensor_maps(builder, op.gemm.out, fp8_copy),
                                                 .derivative = make_tensor_map(builder, op.derivative),
                                                 .d_bias_partials = sums.partials});
  sums.launch_final_reduction(builder, op.accumulate_bias, op.derivative.row_count);
}

std::string check_wgmma_linear_cross_entropy_support(const LinearCrossEntropy& op, const Target& target) {
  return check_wgmma_gemm_support(op.make_logits_gemm(op.x, op.get_logits()), {}, target);
}

void lower_wgmma_linear_cross_entropy(const LinearCrossEntropy& op, Lowering& builder) {
  const i64 token_count = op.x.row_count;
  const Gemm logits_gemm = op.make_logits_gemm(op.x, op.get_logits());
  const Tensor exp_logits =
      op.state ? builder.allocate_temporary(DType::bf16, token_count, op.lm_head.row_count) : Tensor{};
  const Tensor scaled_x = op.state ? builder.allocate_temporary(DType::bf16, token_count, op.x.column_count) : Tensor{};
  const Sm90LinearCrossEntropyArgs args{
      .operands = make_gemm_operands(logits_gemm, builder),
      .exp_logits_maps = make_output_tensor_maps(builder, exp_logits, {}),
      .x = builder.get_pointer(op.x),
      .weight = builder.get_pointer(op.lm_head),
      .targets = builder.get_pointer(op.targets),
      .state = builder.get_pointer(op.state),
      .target_logits = builder.allocate_float_workspace(token_count),
      .partial_sums = builder.allocate_float_workspace(token_count * ceil_div(op.lm_head.row_count, kTileDim)),
      .row_scales = builder.allocate_float_workspace(token_count),
      .exp_logits = builder.get_pointer(exp_logits),
      .scaled_x = builder.get_pointer(scaled_x),
      .d_x = builder.get_pointer(op.d_x),
      .losses = builder.get_pointer(op.losses),
      .soft_cap = op.cap};
  const auto constants = make_gemm_constants(logits_gemm, {{"VOCAB_SIZE", op.vocab_size},
                                                           {"COMPUTE_GRADIENT", op.state ? 1 : 0},
                                                           {"HAS_SOFT_CAP", op.cap > 0 ? 1 : 0},
                                                           make_fp8_constant(DType::bf16)});
  for (const char* source :
       {"loss/sm90_linear_cross_entropy_target_logit.cu", "loss/sm90_linear_cross_entropy_exp_gemm.cu",
        "loss/sm90_linear_cross_entropy_finalize.cu"}) {
    builder.add_kernel(source, DType::bf16, constants, args);
  }
  if (!op.state) return;
  builder.add_cublaslt_gemm(op.make_d_x_gemm(exp_logits));
  builder.add_kernel("loss/sm90_linear_cross_entropy_scale_grad.cu", DType::bf16, constants, args);
  builder.move_to_side_stream({op.d_lm_head}, token_count);
  builder.add_cublaslt_gemm(op.make_d_lm_head_gemm(exp_logits, scaled_x));
}

std::string check_wgmma_attention_support(const Attention& op, const Fp8Copy& fp8_copy, const Target& target) {
  if (std::string unsupported_reason = check_sm90_bf16_support(op.qkv.dtype, target); !unsupported_reason.empty())
    return unsupported_reason;
  if (op.get_head_dim() == 64 || op.get_head_dim() == 128) return check_fp8_copy_support(fp8_copy, op.get_batch_size());
  return fmt::format("requires head_dim 64 or 128; got {}", op.get_head_dim());
}

void lower_wgmma_attention(const Attention& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  builder.add_kernel("attention/sm90_attention_forward.cu", DType::bf16, make_sm90_attention_constants({op}, fp8_copy),
                     Sm90AttentionArgs{.qkv = make_tensor_map(builder, op.qkv, op.get_batch_size()),
                                       .out = make_output_tensor_maps(builder, op.out, fp8_copy, op.get_batch_size()),
                                       .lse = builder.get_pointer(op.lse),
                                       .bounds = builder.get_pointer(op.bounds),
                                       .dropout = builder.make_dropout_params(op.dropout),
                                       .scale = op.scale});
}

std::string check_wgmma_attention_backward_support(const AttentionBackward& op, const Fp8Copy& fp8_copy,
                                                   const Target& target) {
  return check_wgmma_attention_support(op.forward, fp8_copy, target);
}

void lower_wgmma_attention_backward(const AttentionBackward& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  const Attention& forward = op.forward;
  const i64 batch_size = forward.get_batch_size();
  const i64 tile_count = batch_size * ceil_div(forward.get_seq_len(), kTileDim);
  const PartialSums sums(builder, {op.d_bias}, tile_count);
  const Sm90AttentionBackwardArgs args{.qkv = make_tensor_map(builder, forward.qkv, batch_size),
                                       .out = make_tensor_map(builder, forward.out, batch_size),
                                       .d_out = make_tensor_map(builder, op.d_out, batch_size),
                                       .d_qkv = make_output_tensor_maps(builder, op.d_qkv, fp8_copy, batch_size),
                                       .lse = builder.get_pointer(forward.lse),
                                       .bounds = builder.get_pointer(forward.bounds),
                                       .inv_rms = builder.get_pointer(op.qk_norm_rope.inv_rms),
                                       .row_stats = builder.get_pointer(builder.allocate_temporary(
                                           DType::bytes, tile_count * forward.num_heads, sizeof(SoftmaxRowStats))),
                                       .d_bias_partials = sums.partials,
                                       .dropout = builder.make_dropout_params(forward.dropout),
                                       .scale = forward.scale};
  for (const char* source : {"attention/sm90_attention_backward_dq.cu", "attention/sm90_attention_backward_dkdv.cu"}) {
    builder.add_kernel(source, DType::bf16, make_sm90_attention_constants(op, fp8_copy), args);
  }
  sums.launch_final_reduction(builder, op.accumulate_bias, op.d_qkv.row_count);
}

}  // namespace kiln::cuda
