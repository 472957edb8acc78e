#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// One step of an exponential moving average, in fp32: ema += ema_update_rate * (weights - ema).
struct EmaUpdate {
  static constexpr std::string_view name = "ema_update";
  Tensor weights, ema;
  Tensor ema_update_rate;  // scalar: 1 - decay

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const EmaUpdate&) const = default;
};

}  // namespace kiln
