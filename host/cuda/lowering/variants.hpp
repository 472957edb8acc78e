// The CUDA variants, grouped by op family. registry.cpp defines their priority. A lower_* function appends an op's
// calls to `builder`. A check_*_support function returns why the variant does not support the op, or an empty string.
#pragma once

#include "cuda/lowering/lowering.hpp"

namespace kiln::cuda {

void lower_embedding(const Embedding& op, Lowering& builder);
void lower_embedding_backward(const EmbeddingBackward& op, Lowering& builder);

// A function with an Fp8Copy parameter handles both the op (`fp8_copy` is absent) and its WithFp8 form.
std::string check_norm_support(const Norm& op, const Fp8Copy& fp8_copy, const Target& target);
std::string check_norm_backward_support(const NormBackward& op, const Fp8Copy& fp8_copy, const Target& target);
void lower_norm(const Norm& op, const Fp8Copy& fp8_copy, Lowering& builder);
void lower_norm_backward(const NormBackward& op, const Fp8Copy& fp8_copy, Lowering& builder);

/// Lowers a GEMM, with cuBLASLt or 3xTF32. Functions with a GemmLowering parameter work with either.
using GemmLowering = void (*)(const Gemm&, Lowering&);
void lower_cublaslt_gemm(const Gemm& op, Lowering& builder);
void lower_tf32x3_gemm(const Gemm& op, Lowering& builder);
std::string check_tf32x3_gemm_support(const Gemm& op, const Target& target);
std::string check_tf32x3_linear_cross_entropy_support(const LinearCrossEntropy& op, const Target& target);
std::vector<Constant> make_gemm_constants(const Gemm& op, std::vector<Constant> constants = {});

void lower_gemm(const Gemm& op, GemmLowering gemm_lowering, Lowering& builder);
void lower_unfused_gemm_bias_act(const GemmBiasAct& op, GemmLowering gemm_lowering, Lowering& builder);
void lower_unfused_gemm_bias_act_backward(const GemmBiasActBackward& op, GemmLowering gemm_lowering, Lowering& builder);
void lower_gated_activation(const GatedActivation& op, Lowering& builder);
void lower_gated_activation_backward(const GatedActivationBackward& op, Lowering& builder);
void lower_center_lm_head(const CenterLmHead& op, Lowering& builder);
void lower_soft_cap(const SoftCap& op, Lowering& builder);
void lower_unfused_linear_cross_entropy(const LinearCrossEntropy& op, GemmLowering gemm_lowering, Lowering& builder);

void lower_attention_bounds(const ComputeAttentionBounds& op, Lowering& builder);
void lower_qk_norm_rope(const QkNormRope& op, Lowering& builder);
std::vector<Constant> make_attention_constants(const Attention& op, std::vector<Constant> constants = {});
std::vector<Constant> make_qk_norm_rope_constants(const QkNormRopeParams& params, i64 head_dim);
std::string check_flash_attention_support(const Attention& op, const Target& target);
std::string check_flash_attention_backward_support(const AttentionBackward& op, const Target& target);
void lower_flash_attention(const Attention& op, Lowering& builder);
void lower_flash_attention_backward(const AttentionBackward& op, Lowering& builder);
void lower_simt_attention(const Attention& op, Lowering& builder);
void lower_simt_attention_backward(const AttentionBackward& op, Lowering& builder);

std::string check_wgmma_gemm_bias_act_support(const GemmBiasAct& op, const Fp8Copy& fp8_copy, const Target& target);
std::string check_wgmma_gemm_bias_act_backward_support(const GemmBiasActBackward& op, const Fp8Copy& fp8_copy,
                                                       const Target& target);
std::string check_wgmma_linear_cross_entropy_support(const LinearCrossEntropy& op, const Target& target);
std::string check_wgmma_attention_support(const Attention& op, const Fp8Copy& fp8_copy, const Target& target);
std::string check_wgmma_attention_backward_support(const AttentionBackward& op, const Fp8Copy& fp8_copy,
                                                   const Target& target);
void lower_wgmma_gemm_bias_act(const GemmBiasAct& op, const Fp8Copy& fp8_copy, Lowering& builder);
void lower_wgmma_gemm_bias_act_backward(const GemmBiasActBackward& op, const Fp8Copy& fp8_copy, Lowering& builder);
void lower_wgmma_linear_cross_entropy(const LinearCrossEntropy& op, Lowering& builder);
void lower_wgmma_attention(const Attention& op, const Fp8Copy& fp8_copy, Lowering& builder);
void lower_wgmma_attention_backward(const AttentionBackward& op, const Fp8Copy& fp8_copy, Lowering& builder);

void lower_write_kv_cache(const WriteKvCache& op, Lowering& builder);
void lower_simt_decode_attention(const DecodeAttention& op, Lowering& builder);
std::string check_split_kv_attention_support(const DecodeAttention& op, const Target& target);
void lower_split_kv_attention(const DecodeAttention& op, Lowering& builder);
void lower_copy_kv_cache(const CopyKvCache& op, Lowering& builder);

std::string check_gemv_decode_linear_support(const DecodeLinear& op, const Target& target);
void lower_gemv_decode_linear(const DecodeLinear& op, Lowering& builder);
std::string check_mma_decode_linear_support(const DecodeLinear& op, const Target& target);
void lower_mma_decode_linear(const DecodeLinear& op, Lowering& builder);
void lower_simt_decode_linear(const DecodeLinear& op, Lowering& builder);
void lower_repetition_penalty(const RepetitionPenalty& op, Lowering& builder);
void lower_sample_token(const SampleToken& op, Lowering& builder);
void lower_column_stats(const ComputeColumnStats& op, Lowering& builder);
void lower_quantize_int8(const QuantizeInt8& op, Lowering& builder);
void lower_scale_inputs(const ScaleInputs& op, Lowering& builder);

void lower_sum(const Sum& op, Lowering& builder);

/// Computes the column sums of `d_out` into `d_bias`. Does nothing if `d_bias` is absent.
void lower_bias_gradient(const Tensor& d_out, const Tensor& d_bias, bool accumulate, Lowering& builder);

Fp8Output make_fp8_output(const Fp8Copy& fp8_copy, Lowering& builder);
Constant make_fp8_constant(DType dtype);
Constant make_fp8_constant(const Fp8Copy& fp8_copy);
void lower_quantize_fp8(const QuantizeFp8& op, Lowering& builder);
void lower_update_fp8_scales(const UpdateFp8Scales& op, Lowering& builder);

KernelSpec get_init_normal_kernel_spec(DType dtype);
void lower_init_normal(const InitNormal& op, Lowering& builder);
void lower_fill_zero(const FillZero& op, Lowering& builder);
void lower_cast(const Cast& op, Lowering& builder);
void lower_adamw(const AdamW& op, Lowering& builder);
void lower_muon_direction(const MuonDirection& op, Lowering& builder);
void lower_muon_step(const MuonStep& op, Lowering& builder);
void lower_ema_update(const EmaUpdate& op, Lowering& builder);

void lower_collective(const Collective& op, Lowering& builder);
void lower_one_bit_compress(const OneBitCompress& op, Lowering& builder);
void lower_one_bit_decompress(const OneBitDecompress& op, Lowering& builder);

/// A two-stage reduction. A first kernel writes `partials`, of shape [partial_count, outputs.size(), output size], and
/// launch_final_reduction sums over the first dimension.
struct PartialSums {
  std::vector<Tensor> outputs;  // up to 3, of equal size; if outputs[0] is absent, there is no reduction
  i64 partial_count;
  float* partials;

  PartialSums(Lowering& builder, std::vector<Tensor> outputs, i64 partial_count);
  void launch_final_reduction(Lowering& builder, bool accumulate) const;

  /// For parameter gradients: may run on the side stream (see Lowering::move_to_side_stream). Does nothing if
  /// outputs[0] is absent.
  void launch_final_reduction(Lowering& builder, bool accumulate, i64 token_count) const;
};

/// Returns the number of partial sums per column that gives a column reduction of `x` enough blocks to fill the GPU.
i64 get_column_reduction_partial_count(const Tensor& x, const Target& target);

}  // namespace kiln::cuda
