#include "ops/inference/int8.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "math/int8.h"

namespace kiln {

Operands ComputeColumnStats::get_operands() {
  return {{"weights", &weights, Access::read}, {"column_stats", &column_stats, Access::write}};
}

void ComputeColumnStats::run_reference(const BufferTable& memory) const {
  std::vector<double> sums(weights.column_count);
  std::vector<double> square_sums(weights.column_count);
  for (i64 row = 0; row < weights.row_count; ++row) {
    const float* values = memory.get_pointer(weights.slice_rows(row, 1));
    for (i64 c = 0; c < weights.column_count; ++c) {
      sums[c] += values[c];
      square_sums[c] += static_cast<double>(values[c]) * values[c];
    }
  }
  for (i64 c = 0; c < weights.column_count; ++c) {
    const double mean = sums[c] / static_cast<double>(weights.row_count);
    const auto variance = static_cast<float>(square_sums[c] / static_cast<double>(weights.row_count) - mean * mean);
    memory.get_pointer<ColumnStats>(column_stats)[c] = {static_cast<float>(mean),
                                                        variance > 0 ? std::sqrt(variance) : 1};
  }
}

Operands QuantizeInt8::get_operands() {
  return {{"weights", &weights, Access::update},
          {"column_stats", &column_stats, Access::read},
          {"quantized", &quantized, Access::write},
          {"scales", &scales, Access::write}};
}

void QuantizeInt8::run_reference(const BufferTable& memory) const {
  const std::vector<ColumnStats> identity_stats(weights.column_count);
  const ColumnStats* stats = column_stats ? memory.get_pointer<ColumnStats>(column_stats) : identity_stats.data();
  const i64 column_count = weights.column_count;
#pragma omp parallel for
  for (i64 row = 0; row < weights.row_count; ++row) {
    float* values = memory.get_pointer(weights.slice_rows(row, 1));
    i8* quantized_row = memory.get_pointer<i8>(quantized.slice_rows(row, 1));
    float amax = 0;
    float nan_accumulator = 0;  // NaN if a weight is not finite; added to the scale, as int8 cannot hold NaN
    for (i64 c = 0; c < column_count; ++c) {
      values[c] = stats[c].standardize(values[c]);
      amax = std::max(amax, std::abs(values[c]));
      nan_accumulator += 0 * values[c];
    }
    const float scale = memory.get_pointer(scales)[row] = amax / kMaxInt8 + nan_accumulator;
    for (i64 c = 0; c < column_count; ++c) {
      quantized_row[c] = round_to_int8(values[c], scale);
      values[c] = stats[c].destandardize(static_cast<float>(quantized_row[c]) * scale);
    }
  }
}

void QuantizeInt8::make_test_inputs(const BufferTable& memory) const {
  for (ColumnStats& stats : std::span(memory.get_pointer<ColumnStats>(column_stats), column_stats.row_count)) {
    stats.stddev = 0.5F + std::abs(stats.stddev);
  }
}

Operands ScaleInputs::get_operands() {
  return {{"x", &x, Access::read},
          {"column_stats", &column_stats, Access::read},
          {"out", &out, Access::write},
          {"row_offsets", &row_offsets, Access::write}};
}

void ScaleInputs::run_reference(const BufferTable& memory) const {
  for (i64 row = 0; row < x.row_count; ++row) {
    double row_offset = 0;
    for (i64 c = 0; c < x.column_count; ++c) {
      const ColumnStats& stats = memory.get_pointer<ColumnStats>(column_stats)[c];
      const float value = memory.get_pointer(x)[row * x.column_count + c];
      memory.get_pointer(out)[row * x.column_count + c] = value * stats.stddev;
      row_offset += static_cast<double>(value) * stats.mean;
    }
    memory.get_pointer(row_offsets)[row] = static_cast<float>(row_offset);
  }
}

}  // namespace kiln
