#include "abi/optimizer.h"
#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

/// Returns the number of blocks per matrix at which the whole grid fills the GPU for one wave.
i64 get_blocks_per_matrix(const Tensor& matrices, const Target& target) {
  return std::clamp<i64>(i64{4} * target.sm_count / matrices.row_count, 1, ceil_div(matrices.column_count, 2048));
}

std::vector<Constant> make_muon_constants(const Tensor& matrices, const Target& target) {
  return {{"MATRIX_COUNT", matrices.row_count},
          {"ELEMENT_COUNT", matrices.column_count},
          {"PARTIAL_COUNT", get_blocks_per_matrix(matrices, target)}};
}

}  // namespace

void lower_muon_direction(const MuonDirection& op, Lowering& builder) {
  const MuonDirectionArgs args{.gradients = builder.get_pointer(op.gradients),
                               .momentum = builder.get_pointer(op.momentum),
                               .direction = builder.get_pointer(op.direction),
                               .partials = builder.allocate_float_workspace(
                                   op.direction.row_count * get_blocks_per_matrix(op.direction, builder.get_target())),
                               .grad_norm_squared = builder.get_pointer(op.grad_norm_squared),
                               .state = builder.get_pointer(op.state)};
  for (const char* source : {"optimizer/muon_momentum.cu", "optimizer/muon_normalize.cu"}) {
    builder.add_kernel(source, op.direction.dtype, make_muon_constants(op.direction, builder.get_target()), args);
  }
}

void lower_muon_step(const MuonStep& op, Lowering& builder) {
  builder.add_kernel("optimizer/muon_step.cu", op.direction.dtype,
                     make_muon_constants(op.direction, builder.get_target()),
                     MuonStepArgs{.direction = builder.get_pointer(op.direction),
                                  .weights = builder.get_pointer(op.weights),
                                  .compute_weights = builder.get_pointer(op.compute_weights),
                                  .grad_norm_squared = builder.get_pointer(op.grad_norm_squared),
                                  .state = builder.get_pointer(op.state),
                                  .lr_scale = op.lr_scale});
}

}  // namespace kiln::cuda
