#include "optim/muon.hpp"

#include <cmath>

#include "math/muon.h"

namespace kiln {
namespace {

/// Orthogonalizes the `matrix_count` matrices stacked in `x`. The Gram matrix is formed over the smaller dimension.
Tensor record_newton_schulz(Program& program, Tensor x, i64 matrix_count) {
  const bool is_tall = x.row_count / matrix_count > x.column_count;
  const i64 gram_size = is_tall ? x.column_count : x.row_count / matrix_count;
  const auto record_gemm = [&](Gemm op, i64 row_count, i64 column_count) {
    op.out = program.create_tensor("muon", Lifetime::temporary, x.dtype, row_count, column_count);
    op.batch_count = matrix_count;
    program.record_op("muon", op);
    return op.out;
  };
  for (int step = 0; step < kNewtonSchulzSteps; ++step) {
    const Tensor gram = record_gemm({.a = x, .b = x, .a_transposed = is_tall, .b_transposed = !is_tall},
                                    matrix_count * gram_size, gram_size);
    const Tensor polynomial =
        record_gemm({.a = gram, .b = gram, .residual = gram, .scale = kNewtonSchulzC, .residual_scale = kNewtonSchulzB},
                    matrix_count * gram_size, gram_size);
    x = record_gemm(
        {.a = is_tall ? x : polynomial, .b = is_tall ? polynomial : x, .residual = x, .residual_scale = kNewtonSchulzA},
        x.row_count, x.column_count);
  }
  return x;
}

void record_muon_batch(Program& program, const std::vector<MuonMatrix>& matrices, i64 row_count, const Tensor& state,
                       const Tensor& grad_norm_squared) {
  const Tensor& first_weight = matrices.front().parameter->compute_weight;
  i64 matrix_count = 0;
  for (const MuonMatrix& matrix : matrices) matrix_count += matrix.parameter->fused_matrix_count;

  // Calls callback(parameter, momentum, its slice of `batch`, flatten) for each parameter. `flatten` reshapes a
  // tensor of the parameter's size to one row per fused matrix.
  const auto for_each_matrix = [&](const Tensor& batch, const auto& callback) {
    i64 first_row = 0;
    for (const MuonMatrix& matrix : matrices) {
      const auto flatten = [&](const Tensor& tensor) {
        return tensor.reshape_rows(matrix.parameter->fused_matrix_count);
      };
      callback(*matrix.parameter, matrix.momentum, flatten(batch.slice_rows(first_row, matrix.parameter->row_count)),
               flatten);
      first_row += matrix.parameter->row_count;
    }
  };
  const Tensor directions = program.create_tensor("muon", Lifetime::temporary, first_weight.dtype,
                                                  matrix_count * row_count, first_weight.column_count);
  for_each_matrix(directions, [&](const Parameter& parameter, const Tensor& momentum, const Tensor& direction,
                                  const auto& flatten) {
    program.record_op(parameter.name, MuonDirection{flatten(parameter.gradient), flatten(momentum), direction,
                                                    grad_norm_squared, state});
  });
  // The lr_scale makes the update per output feature independent of the number of output features.
  const float lr_scale =
      std::sqrt(std::max(1.0F, static_cast<float>(row_count) / static_cast<float>(first_weight.column_count)));
  for_each_matrix(
      record_newton_schulz(program, directions, matrix_count),
      [&](const Parameter& parameter, const Tensor& /*momentum*/, const Tensor& direction, const auto& flatten) {
        const Tensor compute_weight = first_weight.dtype == DType::f32 ? Tensor{} : flatten(parameter.compute_weight);
        program.record_op(parameter.name, MuonStep{direction, flatten(parameter.master), compute_weight,
                                                   grad_norm_squared, state, lr_scale});
      });
}

}  // namespace

void record_muon_update(Program& program, const std::vector<MuonMatrix>& matrices, const Tensor& state,
                        const Tensor& grad_norm_squared) {
  std::map<std::pair<i64, i64>, std::vector<MuonMatrix>> matrices_by_shape;
  for (const MuonMatrix& matrix : matrices) {
    matrices_by_shape[{matrix.parameter->row_count / matrix.parameter->fused_matrix_count,
                       matrix.parameter->column_count}]
        .push_back(matrix);
  }
  for (const auto& [shape, batch] : matrices_by_shape)
    record_muon_batch(program, batch, shape.first, state, grad_norm_squared);
}

}  // namespace kiln
