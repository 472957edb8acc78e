#pragma once

#include <span>

#include "ops/tensor.hpp"

namespace kiln {

/// total = the sum of the fp32 `values`, or of their squares if sum_squares.
struct Sum {
  static constexpr std::string_view name = "sum";
  Tensor values, total;
  bool sum_squares = false;
  bool accumulate = false;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const Sum&) const = default;
};

/// Writes `sums` to `destination`, or adds them if `accumulate`. Does nothing if `destination` is null.
void store_sums(std::span<const double> sums, float* destination, bool accumulate);

/// sums[c] = the sum over r of x[r][c]. Does nothing if `sums` is absent.
void sum_columns(const BufferTable& memory, const Tensor& x, const Tensor& sums, bool accumulate);

}  // namespace kiln
