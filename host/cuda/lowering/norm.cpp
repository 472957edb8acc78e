#include "abi/norm.h"

#include <fmt/format.h>

#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

std::string check_fp8_tile_support(const Fp8Copy& fp8_copy, const Target& target) {
  constexpr i64 kReservedKib = 3;  // for the kernel's static shared memory
  const i64 max_column_count = (target.get_max_smem_kib() - kReservedKib) * 1024 / kFp8RowAlignment - 48;
  if (fp8_copy.row_major.column_count <= max_column_count) return {};
  return fmt::format("requires at most {} columns, so that a {}-row FP8 tile fits in shared memory; got {}",
                     max_column_count, kFp8RowAlignment, fp8_copy.row_major.column_count);
}

}  // namespace

std::string check_norm_support(const Norm& /*op*/, const Fp8Copy& fp8_copy, const Target& target) {
  return check_fp8_tile_support(fp8_copy, target);
}

std::string check_norm_backward_support(const NormBackward& /*op*/, const Fp8Copy& fp8_copy, const Target& target) {
  return check_fp8_tile_support(fp8_copy, target);
}

void lower_norm(const Norm& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  builder.add_kernel("norm/norm_forward.cu", op.x.dtype,
                     {{"ROW_COUNT", op.x.row_count},
                      {"COLUMN_COUNT", op.x.column_count},
                      {"SEQ_LEN", op.seq_len},
                      {"SUBTRACT_MEAN", op.subtract_mean ? 1 : 0},
                      {"HAS_BIAS", op.bias ? 1 : 0},
                      {"HAS_BRANCH", op.branch ? 1 : 0},
                      {"HAS_DROPOUT", op.dropout ? 1 : 0},
                      make_fp8_constant(fp8_copy)},
                     NormArgs{.x = builder.get_pointer(op.x),
                              .branch = builder.get_pointer(op.branch),
                              .weight = builder.get_pointer(op.weight),
                              .bias = builder.get_pointer(op.bias),
                              .sum = builder.get_pointer(op.sum),
                              .out = builder.get_pointer(op.out),
                              .stats = builder.get_pointer(op.stats),
                              .fp8 = make_fp8_output(fp8_copy, builder),
                              .dropout = builder.make_dropout_params(op.dropout),
                              .epsilon = op.epsilon});
}

void lower_norm_backward(const NormBackward& op, const Fp8Copy& fp8_copy, Lowering& builder) {
  // Launch only as many blocks as can be resident, about 12 KiB of rows per SM. More would only add partial sums.
  const i64 blocks_per_sm =
      std::clamp<i64>(12288 / round_up(op.sum.column_count * get_element_bytes(op.sum.dtype), 512), 1, 16);
  const i64 partial_count =
      fp8_copy ? ceil_div(op.sum.row_count, kFp8RowAlignment)
               : std::min(ceil_div(op.sum.row_count, 2), blocks_per_sm * builder.get_target().sm_count);
  const bool has_bias = op.d_bias || op.d_branch_bias;
  const PartialSums sums(builder,
                         has_bias ? std::vector{op.d_weight, op.d_bias, op.d_branch_bias} : std::vector{op.d_weight},
                         partial_count);
  builder.add_kernel("norm/norm_backward.cu", op.sum.dtype,
                     {{"ROW_COUNT", op.sum.row_count},
                      {"COLUMN_COUNT", op.sum.column_count},
                      {"SEQ_LEN", op.seq_len},
                      {"PARTIAL_COUNT", partial_count},
                      {"SUBTRACT_MEAN", op.subtract_mean ? 1 : 0},
                      {"HAS_BIAS", has_bias ? 1 : 0},
                      {"HAS_RESIDUAL", op.d_residual ? 1 : 0},
                      {"HAS_DROPOUT", op.dropout ? 1 : 0},
                      make_fp8_constant(fp8_copy)},
                     NormBackwardArgs{.d_out = builder.get_pointer(op.d_out),
                                      .d_residual = builder.get_pointer(op.d_residual),
                                      .sum = builder.get_pointer(op.sum),
                                      .stats = builder.get_pointer(op.stats),
                                      .weight = builder.get_pointer(op.weight),
                                      .d_sum = builder.get_pointer(op.d_sum),
                                      .d_branch = builder.get_pointer(op.d_branch),
                                      .partials = sums.partials,
                                      .fp8 = make_fp8_output(fp8_copy, builder),
                                      .dropout = builder.make_dropout_params(op.dropout)});
  sums.launch_final_reduction(builder, op.accumulate, op.sum.row_count);
}

}  // namespace kiln::cuda
