#include "abi/optimizer.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

constexpr const char* kInitNormalPath = "optimizer/init_normal.cu";

}  // namespace

KernelSpec get_init_normal_kernel_spec(DType dtype) {
  return make_kernel_spec<InitNormalArgs>(kInitNormalPath, dtype, {make_fp8_constant(dtype)});
}

void lower_init_normal(const InitNormal& op, Lowering& builder) {
  const DType dtype = op.values.dtype;
  builder.add_kernel(kInitNormalPath, dtype, {make_fp8_constant(dtype)},
                     InitNormalArgs{.values = builder.get_untyped_pointer(
                                        op.values, {DType::f32, DType::bf16, DType::e4m3, DType::e5m2}),
                                    .element_count = op.values.size(),
                                    .rng_key = op.rng_key,
                                    .mean = op.mean,
                                    .stddev = op.stddev});
}

void lower_fill_zero(const FillZero& op, Lowering& builder) { builder.add_memset(op.values); }

void lower_cast(const Cast& op, Lowering& builder) {
  builder.add_kernel("optimizer/cast.cu", op.destination.dtype, {{"FROM_BF16", op.source.dtype == DType::bf16 ? 1 : 0}},
                     CastArgs{.source = builder.get_untyped_pointer(op.source, {DType::f32, DType::bf16}),
                              .destination = builder.get_pointer(op.destination),
                              .element_count = op.source.size()});
}

void lower_adamw(const AdamW& op, Lowering& builder) {
  builder.add_kernel("optimizer/adamw.cu", op.compute_weights.dtype, {{"ELEMENT_COUNT", op.weights.size()}},
                     AdamWArgs{.weights = builder.get_pointer(op.weights),
                               .compute_weights = builder.get_pointer(op.compute_weights),
                               .gradients = builder.get_pointer(op.gradients),
                               .exp_avg = builder.get_pointer(op.exp_avg),
                               .exp_avg_sq = builder.get_pointer(op.exp_avg_sq),
                               .grad_norm_squared = builder.get_pointer(op.grad_norm_squared),
                               .state = builder.get_pointer(op.state),
                               .use_weight_decay = op.use_weight_decay});
}

}  // namespace kiln::cuda
