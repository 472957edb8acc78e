#include <omp.h>

#include "cpu/activation.hpp"
#include "cpu/blas.hpp"
#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

/// Calls `body` with `activation` as a compile-time constant, so that its loop has no switch and can be vectorized.
template <int kIndex = 0, class Body>
void dispatch_activation(Activation activation, const Body& body) {
  if constexpr (kIndex < static_cast<int>(Activation::count)) {
    if (static_cast<int>(activation) != kIndex) return dispatch_activation<kIndex + 1>(activation, body);
    body(std::integral_constant<Activation, static_cast<Activation>(kIndex)>{});
  }
}

}  // namespace

void run_simd(const Gemm& op, const BufferTable& memory) {
  if (op.a_scale) return op.run_dequantized(memory, run_simd);
  if (op.batch_count > 1) {
    for (i64 index = 0; index < op.batch_count; ++index) run_simd(op.get_batch_entry(index), memory);
    return;
  }
  const MatrixView a{memory.get_pointer(op.a), op.a.column_count, op.a_transposed};
  const MatrixView b{memory.get_pointer(op.b), op.b.column_count, op.b_transposed};
  const MatrixView out{memory.get_pointer(op.out), op.out.column_count};
  const float* bias = memory.get_pointer(op.bias);
  // Partition the larger of M and N across the threads. OpenBLAS's threads synchronize on shared packed panels, which
  // is slower for small GEMMs than packing the other operand once per thread.
  const bool partition_rows = op.out.row_count >= op.out.column_count;
  const i64 partition_extent = partition_rows ? op.out.row_count : op.out.column_count;
  parallel_for_blocks(
      partition_extent, round_up(ceil_div(partition_extent, omp_get_max_threads()), 16),
      [&](i64 /*block*/, i64 begin, i64 end) {
        const i64 row = partition_rows ? begin : 0;
        const i64 column = partition_rows ? 0 : begin;
        const GemmShape shape{partition_rows ? end - begin : op.out.row_count,
                              partition_rows ? op.out.column_count : end - begin, op.get_k()};
        const MatrixView out_block = out.get_submatrix(row, column);
        for (i64 r = 0; op.residual && r < shape.m; ++r) {
          const float* residual = memory.get_pointer(op.residual) + (row + r) * op.out.column_count + column;
          simd_for(shape.n,
                   [=, values = out_block[r], factor = op.residual_scale](i64 c) { values[c] = factor * residual[c]; });
        }
        const bool has_addend = op.accumulate || op.residual;
        for (i64 r = 0; bias != nullptr && r < shape.m; ++r) {
          simd_for(shape.n, [values = out_block[r], block_bias = bias + column, has_addend](i64 c) {
            values[c] = has_addend ? values[c] + block_bias[c] : block_bias[c];
          });
        }
        sgemm(out_block, a.get_submatrix(row, 0), b.get_submatrix(0, column), shape, has_addend || bias != nullptr,
              op.scale);
      });
}

void apply_activation_in_place(Activation activation, const Tensor& values, const Tensor& derivatives,
                               const BufferTable& memory) {
  const i64 column_count = values.column_count;
  dispatch_activation(activation, [&](auto activation_constant) {
    parallel_for(values.row_count, [&](i64 row) {
      float* x = memory.get_pointer(values) + row * column_count;
      if (!derivatives)
        return simd_for(column_count, [=](i64 c) { x[c] = apply_activation(activation_constant, x[c]).value; });
      simd_for(column_count, [=, derivative = memory.get_pointer(derivatives) + row * column_count](i64 c) {
        const ActivationResult result = apply_activation(activation_constant, x[c]);
        x[c] = result.value;
        derivative[c] = result.derivative;
      });
    });
  });
}

void run_simd(const GemmBiasAct& op, const BufferTable& memory) {
  run_simd(op.gemm, memory);
  apply_activation_in_place(op.activation, op.gemm.out, op.derivative, memory);
}

void run_simd(const GemmBiasActBackward& op, const BufferTable& memory) {
  run_simd(op.gemm, memory);
  const auto apply_derivative = [gradient = memory.get_pointer(op.gemm.out),
                                 derivative = memory.get_pointer(op.derivative)](i64 offset) {
    return gradient[offset] *= derivative[offset];
  };
  sum_columns(op.derivative, apply_derivative, memory.get_pointer(op.d_bias), op.accumulate_bias);
}

void run_simd(const GatedActivation& op, const BufferTable& memory) {
  const i64 column_count = op.out.column_count;
  dispatch_activation(op.activation, [&](auto activation_constant) {
    parallel_for(op.out.row_count, [&](i64 row) {
      const float* x = memory.get_pointer(op.x.slice_rows(row, 1));
      float* out = memory.get_pointer(op.out.slice_rows(row, 1));
      simd_for(column_count,
               [=](i64 c) { out[c] = apply_activation(activation_constant, x[c]).value * x[column_count + c]; });
    });
  });
}

void run_simd(const GatedActivationBackward& op, const BufferTable& memory) {
  const i64 column_count = op.d_out.column_count;
  dispatch_activation(op.activation, [&](auto activation_constant) {
    parallel_for(op.x.row_count, [&](i64 row) {
      const float* x = memory.get_pointer(op.x.slice_rows(row, 1));
      const float* d_out = memory.get_pointer(op.d_out.slice_rows(row, 1));
      simd_for(column_count, [=, d_x = memory.get_pointer(op.d_x.slice_rows(row, 1))](i64 c) {
        const ActivationResult gate = apply_activation(activation_constant, x[c]);
        d_x[c] = d_out[c] * gate.derivative * x[column_count + c];
        d_x[column_count + c] = d_out[c] * gate.value;
      });
    });
  });
  const auto load_gradient = [d_x = memory.get_pointer(op.d_x)](i64 offset) { return d_x[offset]; };
  sum_columns(op.d_x, load_gradient, memory.get_pointer(op.d_bias), op.accumulate_bias);
}

}  // namespace kiln::cpu
