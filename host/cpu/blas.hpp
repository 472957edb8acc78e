#pragma once

#include <cblas.h>

#include <algorithm>

#include "abi/common.h"

namespace kiln::cpu {

/// A strided view of a row-major matrix, optionally transposed.
struct MatrixView {
  float* data;
  i64 stride;
  bool transposed = false;

  [[nodiscard]] MatrixView transpose() const { return {data, stride, !transposed}; }
  [[nodiscard]] MatrixView get_submatrix(i64 row, i64 column = 0) const {
    return {data + (transposed ? column * stride + row : row * stride + column), stride, transposed};
  }
  float* operator[](i64 row) const { return data + row * stride; }
};

struct GemmShape {
  i64 m, n, k;
};

/// Computes out = scale * a * b, or adds that to `out` if `accumulate` is set. OpenBLAS uses all threads unless it is
/// called inside a parallel region.
inline void sgemm(const MatrixView& out, const MatrixView& a, const MatrixView& b, GemmShape shape, bool accumulate,
                  float scale = 1) {
  const auto get_transpose_flag = [](const MatrixView& view) { return view.transposed ? CblasTrans : CblasNoTrans; };
  const auto to_blas_int = [](i64 value) { return static_cast<blasint>(value); };
  // Zero `out` here and pass beta = 1, because OpenBLAS's beta = 0 path zeroes it several times more slowly on AVX2.
  const i64 rows_per_fill = out.stride == shape.n ? shape.m : 1;
  for (i64 row = 0; !accumulate && row < shape.m; row += rows_per_fill)
    std::fill_n(out[row], rows_per_fill * shape.n, 0.0F);
  cblas_sgemm(CblasRowMajor, get_transpose_flag(a), get_transpose_flag(b), to_blas_int(shape.m), to_blas_int(shape.n),
              to_blas_int(shape.k), scale, a.data, to_blas_int(a.stride), b.data, to_blas_int(b.stride), 1, out.data,
              to_blas_int(out.stride));
}

}  // namespace kiln::cpu
