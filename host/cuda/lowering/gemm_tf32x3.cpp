// fp32 GEMM on tensor cores (3xTF32), for GPUs on which three TF32 MMAs are faster than fp32 on CUDA cores.
#include <fmt/format.h>

#include "abi/gemm.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

/// Returns the split-K factor with the lowest estimated cost. The unit of cost is one block's time per element of K.
i64 select_split_k(const Gemm& op, const Target& target) {
  constexpr i64 kMaxSplitK = 32;
  constexpr i64 kBlockOverhead = 64;
  const i64 tile_count = ceil_div(op.out.row_count, kTf32TileDim) * ceil_div(op.out.column_count, kTf32TileDim);
  const auto estimate_cost = [&](i64 split_k) {
    const i64 reduction_cost = split_k == 1 ? 0 : kBlockOverhead + tile_count * split_k;
    return ceil_div(tile_count * split_k, target.sm_count) * (op.get_k() / split_k + kBlockOverhead) + reduction_cost;
  };
  i64 best_split_k = 1;
  for (i64 split_k = 2; split_k <= kMaxSplitK; ++split_k)
    best_split_k = estimate_cost(split_k) < estimate_cost(best_split_k) ? split_k : best_split_k;
  return best_split_k;
}

}  // namespace

std::string check_tf32x3_gemm_support(const Gemm& op, const Target& target) {
  if (op.a.dtype != DType::f32) return "requires fp32";
  if (target.sm != 80 && target.sm != 90) return "requires sm_80 or sm_90";
  if (op.batch_count != 1 || op.scale != 1 || op.residual_scale != 1) return "does not support batched or scaled GEMMs";
  if (op.a.column_count % 4 != 0 || op.b.column_count % 4 != 0 || op.out.column_count % 4 != 0)
    return fmt::format("requires leading dimensions that are multiples of 4; got {}, {} and {}", op.a.column_count,
                       op.b.column_count, op.out.column_count);
  if (op.out.row_count > kTf32TileDim / 2 && op.count_flops() >= 1e8) return {};
  return fmt::format("requires M > {} and at least 1e8 FLOPs; got M = {} and {:.2g} FLOPs", kTf32TileDim / 2,
                     op.out.row_count, op.count_flops());
}

std::string check_tf32x3_linear_cross_entropy_support(const LinearCrossEntropy& op, const Target& target) {
  return check_tf32x3_gemm_support(op.make_logits_gemm(op.x, op.get_logits()), target);
}

void lower_tf32x3_gemm(const Gemm& op, Lowering& builder) {
  const i64 split_k = select_split_k(op, builder.get_target());
  const Tensor& addend = op.accumulate ? op.out : op.residual;
  const GemmTf32x3Args args{.a = builder.get_pointer(op.a),
                            .b = builder.get_pointer(op.b),
                            .bias = builder.get_pointer(op.bias),
                            .c = builder.get_pointer(addend),
                            .partials = builder.get_pointer(
                                split_k == 1 ? op.out : builder.allocate_temporary(DType::f32, split_k, op.out.size())),
                            .out = builder.get_pointer(op.out)};
  builder.add_kernel("gemm/gemm_tf32x3.cu", DType::f32,
                     make_gemm_constants(op, {{"A_TRANSPOSED", op.a_transposed ? 1 : 0},
                                              {"B_TRANSPOSED", op.b_transposed ? 1 : 0},
                                              {"HAS_BIAS", op.bias ? 1 : 0},
                                              {"HAS_C", addend ? 1 : 0},
                                              {"SPLIT_K", split_k}}),
                     args);
  if (split_k > 1)
    builder.add_kernel("gemm/split_k_reduce.cu", DType::f32, {{"ELEMENT_COUNT", op.out.size()}, {"SPLIT_K", split_k}},
                       SplitKReduceArgs{args});
}

}  // namespace kiln::cuda
