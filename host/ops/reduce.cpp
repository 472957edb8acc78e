#include "ops/reduce.hpp"

#include <cmath>

namespace kiln {

void sum_columns(const BufferTable& memory, const Tensor& x, const Tensor& sums, bool accumulate) {
  if (!sums) return;
  std::vector<double> totals(x.column_count);
  for (i64 i = 0; i < x.size(); ++i) totals[i % x.column_count] += memory.get_pointer(x)[i];
  store_sums(totals, memory.get_pointer(sums), accumulate);
}

Operands Sum::get_operands() {
  return {{"values", &values, Access::read}, {"total", &total, get_output_access(accumulate)}};
}

void Sum::run_reference(const BufferTable& memory) const {
  double sum = 0;
  for (const double value : std::span(memory.get_pointer(values), values.size()))
    sum += sum_squares ? value * value : value;
  store_sums({&sum, 1}, memory.get_pointer(total), accumulate);
}

void Sum::make_test_inputs(const BufferTable& memory) const {
  // Losses are positive. Signed values could cancel to near 0, which would make the relative error meaningless.
  for (float& value : std::span(memory.get_pointer(values), values.size()))
    value = sum_squares ? value : std::abs(value);
  if (accumulate) *memory.get_pointer(total) = static_cast<float>(values.size());
}

void store_sums(std::span<const double> sums, float* destination, bool accumulate) {
  for (size_t i = 0; destination != nullptr && i < sums.size(); ++i)
    destination[i] = sums[i] + (accumulate ? destination[i] : 0);
}

}  // namespace kiln
