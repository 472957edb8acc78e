#include "ops/optimizer/ema.hpp"

namespace kiln {

Operands EmaUpdate::get_operands() {
  return {{"weights", &weights, Access::read},
          {"ema_update_rate", &ema_update_rate, Access::read},
          {"ema", &ema, Access::update}};
}

void EmaUpdate::run_reference(const BufferTable& memory) const {
  const float alpha = *memory.get_pointer(ema_update_rate);
  const float* const source = memory.get_pointer(weights);
  float* const average = memory.get_pointer(ema);
  // In this form, rounding cannot make the average of a constant drift.
  for (i64 i = 0; i < ema.size(); ++i) average[i] += alpha * (source[i] - average[i]);
}

}  // namespace kiln
