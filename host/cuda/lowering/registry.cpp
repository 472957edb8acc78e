#include "cuda/lowering/registry.hpp"

#include <set>

#include "base/error.hpp"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

struct Variant {
  std::string_view op_name;
  std::string_view name;
  std::function<void(const Op&, Lowering&)> lower_op;
  std::function<std::string(const Op&, const Target&)> check_support;

  template <class T>
  Variant(std::string_view name, void (*lower_typed_op)(const T&, Lowering&),
          std::string (*check_typed_op)(const T&, const Target&) = nullptr)
      : op_name(T::name),
        name(name),
        lower_op([=](const Op& any_op, Lowering& builder) { lower_typed_op(std::get<T>(any_op), builder); }),
        check_support([=](const Op& any_op, const Target& target) {
          return check_typed_op != nullptr ? check_typed_op(std::get<T>(any_op), target) : "";
        }) {}
};

template <class T>
using Fp8FusedLowering = void (*)(const T&, const Fp8Copy&, Lowering&);
template <class T>
using Fp8FusedSupportCheck = std::string (*)(const T&, const Fp8Copy&, const Target&);

/// Creates the variants of an op and of its WithFp8 form from one lowering function that takes an Fp8Copy.
template <class T, Fp8FusedLowering<T> kLower, Fp8FusedSupportCheck<T> kCheckSupport>
struct Fp8FusedVariantFactory {
  static Variant make_variant(std::string_view name) {
    return {name, +[](const T& op, Lowering& builder) { kLower(op, {}, builder); },
            +[](const T& op, const Target& target) { return kCheckSupport(op, {}, target); }};
  }

  static Variant make_fp8_variant(std::string_view name) {
    return {name, +[](const WithFp8<T>& op, Lowering& builder) { kLower(op.inner, op.fp8, builder); },
            +[](const WithFp8<T>& op, const Target& target) { return kCheckSupport(op.inner, op.fp8, target); }};
  }
};

using RowwiseNorm = Fp8FusedVariantFactory<Norm, lower_norm, check_norm_support>;
using RowwiseNormBackward = Fp8FusedVariantFactory<NormBackward, lower_norm_backward, check_norm_backward_support>;
using WgmmaGemmBiasAct =
    Fp8FusedVariantFactory<GemmBiasAct, lower_wgmma_gemm_bias_act, check_wgmma_gemm_bias_act_support>;
using WgmmaGemmBiasActBackward = Fp8FusedVariantFactory<GemmBiasActBackward, lower_wgmma_gemm_bias_act_backward,
                                                        check_wgmma_gemm_bias_act_backward_support>;
using WgmmaAttention = Fp8FusedVariantFactory<Attention, lower_wgmma_attention, check_wgmma_attention_support>;
using WgmmaAttentionBackward =
    Fp8FusedVariantFactory<AttentionBackward, lower_wgmma_attention_backward, check_wgmma_attention_backward_support>;

template <auto kLower, GemmLowering kGemmLowering, class T>
void lower_with_gemm(const T& op, Lowering& builder) {
  kLower(op, kGemmLowering, builder);
}

template <class T>
std::string check_tf32x3_inner_gemm_support(const T& op, const Target& target) {
  return check_tf32x3_gemm_support(op.gemm, target);
}

const std::vector<Variant>& get_variants();

/// Lowers the inner op with its first supported variant, followed by a separate kernel that writes the FP8 copy.
template <class T>
void lower_unfused_quantize(const WithFp8<T>& op, Lowering& builder) {
  T inner = op.inner;
  Tensor& result = get_gemm_input(inner).tensor;
  if (result.buffer_index == Tensor::kInWorkspace)
    result = builder.allocate_temporary(result.dtype, result.row_count, result.column_count);
  const auto supports_inner_op = [&](const Variant& variant) {
    return variant.op_name == T::name && variant.check_support(inner, builder.get_target()).empty();
  };
  std::find_if(get_variants().begin(), get_variants().end(), supports_inner_op)->lower_op(inner, builder);
  builder.keep_on_main_stream();
  lower_quantize_fp8({result, op.fp8}, builder);
}

/// The variants in priority order: an op uses the first one that supports it.
const std::vector<Variant>& get_variants() {
  static const std::vector<Variant> variants = {
      {"gather", lower_embedding},
      {"sorted", lower_embedding_backward},
      RowwiseNorm::make_variant("rowwise"),
      RowwiseNormBackward::make_variant("rowwise"),
      {"tf32x3", lower_with_gemm<lower_gemm, lower_tf32x3_gemm, Gemm>, check_tf32x3_gemm_support},
      {"cublaslt", lower_with_gemm<lower_gemm, lower_cublaslt_gemm, Gemm>},
      WgmmaGemmBiasAct::make_variant("wgmma"),
      WgmmaGemmBiasActBackward::make_variant("wgmma"),
      {"tf32x3_unfused", lower_with_gemm<lower_unfused_gemm_bias_act, lower_tf32x3_gemm, GemmBiasAct>,
       check_tf32x3_inner_gemm_support<GemmBiasAct>},
      {"cublaslt_unfused", lower_with_gemm<lower_unfused_gemm_bias_act, lower_cublaslt_gemm, GemmBiasAct>},
      {"tf32x3_unfused", lower_with_gemm<lower_unfused_gemm_bias_act_backward, lower_tf32x3_gemm, GemmBiasActBackward>,
       check_tf32x3_inner_gemm_support<GemmBiasActBackward>},
      {"cublaslt_unfused",
       lower_with_gemm<lower_unfused_gemm_bias_act_backward, lower_cublaslt_gemm, GemmBiasActBackward>},
      {"elementwise", lower_gated_activation},
      {"elementwise", lower_gated_activation_backward},
      {"scan", lower_attention_bounds},
      {"elementwise", lower_qk_norm_rope},
      WgmmaAttention::make_variant("wgmma"),
      WgmmaAttentionBackward::make_variant("wgmma"),
      {"flash_mma", lower_flash_attention, check_flash_attention_support},
      {"flash_mma", lower_flash_attention_backward, check_flash_attention_backward_support},
      {"simt", lower_simt_attention},
      {"simt", lower_simt_attention_backward},
      {"copy", lower_write_kv_cache},
      {"split_kv", lower_split_kv_attention, check_split_kv_attention_support},
      {"block_per_head", lower_simt_decode_attention},
      {"copy", lower_copy_kv_cache},
      {"elementwise", lower_center_lm_head},
      {"elementwise", lower_soft_cap},
      {"wgmma", lower_wgmma_linear_cross_entropy, check_wgmma_linear_cross_entropy_support},
      {"tf32x3_unfused", lower_with_gemm<lower_unfused_linear_cross_entropy, lower_tf32x3_gemm, LinearCrossEntropy>,
       check_tf32x3_linear_cross_entropy_support},
      {"cublaslt_unfused",
       lower_with_gemm<lower_unfused_linear_cross_entropy, lower_cublaslt_gemm, LinearCrossEntropy>},
      {"gemv", lower_gemv_decode_linear, check_gemv_decode_linear_support},
      {"mma", lower_mma_decode_linear, check_mma_decode_linear_support},
      {"rowwise", lower_simt_decode_linear},
      {"rowwise", lower_repetition_penalty},
      {"rejection", lower_sample_token},
      {"columnwise", lower_column_stats},
      {"rowwise", lower_quantize_int8},
      {"rowwise", lower_scale_inputs},
      {"two_stage", lower_sum},
      {"elementwise", lower_init_normal},
      {"memset", lower_fill_zero},
      {"elementwise", lower_cast},
      {"elementwise", lower_adamw},
      {"elementwise", lower_muon_direction},
      {"elementwise", lower_muon_step},
      {"elementwise", lower_ema_update},
      {"nccl", lower_collective},
      {"warp_per_row", lower_one_bit_compress},
      {"elementwise", lower_one_bit_decompress},
      RowwiseNorm::make_fp8_variant("rowwise"),
      RowwiseNormBackward::make_fp8_variant("rowwise"),
      WgmmaGemmBiasAct::make_fp8_variant("wgmma"),
      WgmmaGemmBiasActBackward::make_fp8_variant("wgmma"),
      WgmmaAttention::make_fp8_variant("wgmma"),
      WgmmaAttentionBackward::make_fp8_variant("wgmma"),
      {"unfused_quantize", lower_unfused_quantize<Norm>},
      {"unfused_quantize", lower_unfused_quantize<NormBackward>},
      {"unfused_quantize", lower_unfused_quantize<GemmBiasAct>},
      {"unfused_quantize", lower_unfused_quantize<GemmBiasActBackward>},
      {"unfused_quantize", lower_unfused_quantize<GatedActivation>},
      {"unfused_quantize", lower_unfused_quantize<GatedActivationBackward>},
      {"unfused_quantize", lower_unfused_quantize<Attention>},
      {"unfused_quantize", lower_unfused_quantize<AttentionBackward>},
      {"elementwise", lower_quantize_fp8},
      {"single_block", lower_update_fp8_scales},
  };
  return variants;
}

Lowering lower_variant(const Variant& variant, const Op& op, const Target& target, const BufferTable* memory) {
  Lowering lowering(target, memory);
  with_error_context(fmt::format("{}/{}", variant.op_name, variant.name), [&] { variant.lower_op(op, lowering); });
  return lowering;
}

}  // namespace

VariantRegistry make_variant_registry(const Target& target) {
  return [target](const Op& op) {
    std::vector<VariantSupport> supports;
    for (const Variant& variant : get_variants()) {
      if (variant.op_name != get_name(op)) continue;
      VariantSupport& support = supports.emplace_back(VariantSupport{variant.name, variant.check_support(op, target)});
      if (!support.unsupported_reason.empty()) continue;
      const Lowering lowering = lower_variant(variant, op, target, nullptr);
      support.workspace_bytes = lowering.get_workspace_bytes();
      support.uses_side_stream = lowering.get_side_stream_range().has_value();
    }
    return supports;
  };
}

std::vector<std::string> get_variant_names() {
  std::set<std::string> names;
  for (const Variant& variant : get_variants()) names.emplace(variant.name);
  return {names.begin(), names.end()};
}

Lowering lower_op(const Op& op, std::string_view variant, const Target& target, const BufferTable* memory) {
  for (const Variant& candidate : get_variants()) {
    if (candidate.op_name == get_name(op) && candidate.name == variant)
      return lower_variant(candidate, op, target, memory);
  }
  throw_runtime_error("{} has no CUDA variant named {}", get_name(op), variant);
}

std::vector<KernelSpec> collect_kernel_specs(const std::vector<std::vector<SelectedVariant>>& op_lists,
                                             const Target& target) {
  std::set<KernelSpec> kernels;
  for (const auto& op_list : op_lists) {
    for (const SelectedVariant& selected : op_list) {
      const Lowering lowering = lower_op(selected.node->op, selected.variant, target);
      for (const Call& call : lowering.get_calls()) {
        if (const auto* kernel_call = std::get_if<KernelCall>(&call)) kernels.insert(kernel_call->kernel);
      }
    }
  }
  return {kernels.begin(), kernels.end()};
}

}  // namespace kiln::cuda
