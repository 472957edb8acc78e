#include "ops/layers/loss.hpp"

#include <algorithm>
#include <cmath>
#include <span>

namespace kiln {

Operands LinearCrossEntropy::get_operands() {
  return {{"x", &x, Access::read},
          {"lm_head", &lm_head, Access::read},
          {"targets", &targets, Access::read},
          {"state", &state, Access::read},
          {"losses", &losses, Access::write},
          {"d_x", &d_x, Access::write},
          {"d_lm_head", &d_lm_head, get_output_access(accumulate)}};
}

void LinearCrossEntropy::run_reference(const BufferTable& memory) const {
  std::vector<float> logit_values(get_logits().size());
  const BufferTable logits_memory{memory.buffers, reinterpret_cast<std::byte*>(logit_values.data())};
  make_logits_gemm(x, get_logits()).run_reference(logits_memory);
  if (cap > 0) SoftCap{get_logits(), cap}.run_reference(logits_memory);
#pragma omp parallel for
  for (i64 r = 0; r < x.row_count; ++r) {
    float* row = &logit_values[r * lm_head.row_count];
    const i32 target = memory.get_pointer<i32>(targets)[r];
    const double row_max = *std::max_element(row, row + vocab_size);
    double sum = 0;
    for (i64 c = 0; c < vocab_size; ++c) sum += std::exp(row[c] - row_max);
    memory.get_pointer(losses)[r] = target == kIgnoreIndex ? 0 : std::log(sum) + row_max - row[target];
    if (!state) continue;

    const double scale = target == kIgnoreIndex ? 0 : memory.get_pointer<StepState>(state)->inv_target_count;
    for (i64 c = 0; c < lm_head.row_count; ++c) {
      const float derivative = cap > 0 ? LogitSoftCap(cap).compute_derivative(row[c]) : 1;
      row[c] = c < vocab_size ? (std::exp(row[c] - row_max) / sum - (c == target ? 1 : 0)) * scale * derivative : 0;
    }
  }
  if (!state) return;
  make_d_x_gemm(get_logits()).run_reference(logits_memory);
  make_d_lm_head_gemm(get_logits(), x).run_reference(logits_memory);
}

void LinearCrossEntropy::make_test_indices(const BufferTable& memory) const {
  for (i64 r = 0; r < x.row_count; ++r) {
    i32& target = memory.get_pointer<i32>(targets)[r];
    target = r % 7 == 3 ? kIgnoreIndex : static_cast<i32>(target % vocab_size);
  }
}

void LinearCrossEntropy::make_test_inputs(const BufferTable& memory) const {
  // Pretrained GPT-2's logits are near -100, far below those of the padding. Reproduce that in the even rows.
  const i64 hidden_size = x.column_count;
  const float weight_stddev = 2 / std::sqrt(static_cast<float>(hidden_size));
  const float weight_mean = -25 / static_cast<float>(hidden_size);
  float* const weights = memory.get_pointer(lm_head);
  for (i64 i = 0; i < lm_head.size(); ++i)
    weights[i] = i < vocab_size * hidden_size ? weights[i] * weight_stddev + weight_mean : 0;
  for (i64 r = 0; r < x.row_count; ++r) {
    const i32 target = memory.get_pointer<i32>(targets)[r];
    for (i64 c = 0; c < hidden_size; ++c) {
      float& value = memory.get_pointer(x)[r * hidden_size + c];
      if (r % 2 == 0) value = value / 2 + 4;
      // Make a few targets so improbable that exp(loss) overflows.
      if (r % 128 == 5 && target != kIgnoreIndex) value = -25 * (weights[target * hidden_size + c] - weight_mean);
    }
  }
}

void CenterLmHead::run_reference(const BufferTable& memory) const {
  std::vector<float> sums(source.column_count);
  for (i64 i = 0; i < get_mean_row_count() * source.column_count; ++i)
    sums[i % source.column_count] += memory.get_pointer(source)[i];
  for (i64 i = 0; i < source.size(); ++i) {
    const float mean = sums[i % source.column_count] / static_cast<float>(get_mean_row_count());
    memory.get_pointer(destination)[i] =
        i < vocab_size * source.column_count ? memory.get_pointer(source)[i] - mean : 0;
  }
}

void SoftCap::run_reference(const BufferTable& memory) const {
  const std::span values(memory.get_pointer(logits), logits.size());
  std::transform(values.begin(), values.end(), values.begin(), LogitSoftCap(cap));
}

}  // namespace kiln
