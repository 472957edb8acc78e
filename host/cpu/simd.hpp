// Single-row loops used by several CPU variants. They are vectorized when inlined into parallel_for.
#pragma once

#include <vector>

#include "cpu/parallel.hpp"
#include "math/random.h"
#include "ops/tensor.hpp"

namespace kiln::cpu {

/// Returns the sum of term(i) for i in [0, element_count).
template <class Term>
float simd_sum(i64 element_count, Term term) {
  // A fixed lane count makes the summation order independent of the SIMD width.
  constexpr i64 kLaneCount = 16;
  float lane_sums[kLaneCount] = {};
  i64 i = 0;
  for (; i + kLaneCount <= element_count; i += kLaneCount) {
#pragma omp simd
    for (i64 lane = 0; lane < kLaneCount; ++lane) lane_sums[lane] += term(i + lane);
  }
  for (i64 stride = kLaneCount / 2; stride > 0; stride /= 2) {
#pragma omp simd
    for (i64 lane = 0; lane < stride; ++lane) lane_sums[lane] += lane_sums[lane + stride];
  }
  for (; i < element_count; ++i) lane_sums[0] += term(i);
  return lane_sums[0];
}

/// Calls body(i) for i in [0, element_count). The iterations must be independent.
template <class Body>
void simd_for(i64 element_count, Body body) {
#pragma omp simd
  for (i64 i = 0; i < element_count; ++i) body(i);
}

inline float simd_max(const float* row, i64 element_count) {
  float max_value = row[0];
#pragma omp simd reduction(max : max_value)
  for (i64 i = 0; i < element_count; ++i) max_value = row[i] > max_value ? row[i] : max_value;
  return max_value;
}

/// Lower limit of exp_clamped's argument. Far below it, libmvec's expf takes its slow path for a negligible result.
constexpr float kMinExponent = -80;

/// Returns exp(max(x, kMinExponent)), for x <= 0.
inline float exp_clamped(float x) { return expf(x < kMinExponent ? kMinExponent : x); }

inline void apply_dropout(float* row, i64 element_count, const DropoutMask& mask, i64 row_index) {
  const u32 key = mask.get_row_seed(row_index);
  simd_for(element_count, [=](i64 c) { row[c] *= mask.get_scale(key, static_cast<u32>(c)); });
}

/// Deterministic column reduction: each block of kBlockRows rows has its own partial sums, which are added in order.
class ColumnSums {
 public:
  static constexpr i64 kBlockRows = 32;

  ColumnSums(i64 row_count, i64 column_count)
      : column_count_(column_count), partial_sums_(ceil_div(row_count, kBlockRows) * column_count) {}

  float* get_block_sums(i64 block_index) { return &partial_sums_[block_index * column_count_]; }

  /// Writes the totals to `destination`, or adds them to it if `accumulate` is set. Does nothing if it is null.
  void store_totals(float* destination, bool accumulate) const {
    if (destination == nullptr) return;
    if (!accumulate) std::fill_n(destination, column_count_, 0.0F);
    for (const float* block_sums = partial_sums_.data(); block_sums != partial_sums_.data() + partial_sums_.size();
         block_sums += column_count_) {
      simd_for(column_count_, [=](i64 c) { destination[c] += block_sums[c]; });
    }
  }

 private:
  i64 column_count_;
  std::vector<float> partial_sums_;
};

/// Computes the column sums of get_value(row * column_count + column) over the shape of `matrix`.
template <class GetValue>
void sum_columns(const Tensor& matrix, const GetValue& get_value, float* destination, bool accumulate) {
  const i64 column_count = matrix.column_count;
  ColumnSums sums(matrix.row_count, column_count);
  parallel_for_blocks(matrix.row_count, ColumnSums::kBlockRows, [&](i64 block_index, i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      simd_for(column_count, [=, block_sums = sums.get_block_sums(block_index)](i64 c) {
        block_sums[c] += get_value(row * column_count + c);
      });
    }
  });
  sums.store_totals(destination, accumulate);
}

}  // namespace kiln::cpu
