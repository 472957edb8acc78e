#include "ops/optimizer/weights.hpp"

#include <algorithm>
#include <span>

#include "math/adamw.h"
#include "math/random.h"

namespace kiln {

Operands InitNormal::get_operands() { return {{"values", &values, Access::write}}; }

void InitNormal::run_reference(const BufferTable& memory) const {
#pragma omp parallel for
  for (i64 i = 0; i < values.size(); ++i) memory.get_pointer(values)[i] = mean + stddev * random_normal(rng_key, i);
}

Operands FillZero::get_operands() { return {{"values", &values, Access::write}}; }

void FillZero::run_reference(const BufferTable& memory) const {
  std::fill_n(memory.get_pointer(values), values.size(), 0.0F);
}

Operands Cast::get_operands() {
  return {{"source", &source, Access::read}, {"destination", &destination, Access::write}};
}

void Cast::run_reference(const BufferTable& memory) const {
  if (destination.dtype == DType::bf16) {
    std::transform(memory.get_pointer(source), memory.get_pointer(source) + source.size(),
                   memory.get_pointer<bf16>(destination), to_bf16);
  } else if (source.dtype == DType::bf16) {
    std::transform(memory.get_pointer<bf16>(source), memory.get_pointer<bf16>(source) + source.size(),
                   memory.get_pointer(destination), to_float);
  } else {
    std::copy_n(memory.get_pointer(source), source.size(), memory.get_pointer(destination));
  }
}

Operands AdamW::get_operands() {
  return {{"weights", &weights, Access::update},
          {"gradients", &gradients, Access::read},
          {"exp_avg", &exp_avg, Access::update},
          {"exp_avg_sq", &exp_avg_sq, Access::update},
          {"grad_norm_squared", &grad_norm_squared, Access::read},
          {"state", &state, Access::read},
          {"compute_weights", &compute_weights, Access::write}};
}

void AdamW::run_reference(const BufferTable& memory) const {
  if (AdamWRule::is_gradient_finite(*memory.get_pointer(grad_norm_squared))) {
    const AdamWRule rule(*memory.get_pointer<StepState>(state), *memory.get_pointer(grad_norm_squared),
                         use_weight_decay);
    for (i64 i = 0; i < weights.size(); ++i) {
      rule.update_weight(memory.get_pointer(weights)[i], memory.get_pointer(exp_avg)[i],
                         memory.get_pointer(exp_avg_sq)[i], memory.get_pointer(gradients)[i]);
    }
  }
  if (compute_weights) Cast{weights, compute_weights}.run_reference(memory);
}

void AdamW::make_test_inputs(const BufferTable& memory) const {
  *memory.get_pointer(grad_norm_squared) = 3;
  for (float& value : std::span(memory.get_pointer(exp_avg_sq), exp_avg_sq.size())) value = 0.1F + value * value;
}

}  // namespace kiln
