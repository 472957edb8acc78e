// Checks a backend against an llm.c debug state, which holds PyTorch's logits, loss and gradients for one batch.
#pragma once

#include "runtime/device.hpp"

namespace kiln {

struct VerifySettings {
  std::string model;
  fs::path debug_state_path;
  std::optional<double> tolerance;  // Overrides all default tolerances.
};

struct TensorComparison {
  std::string name;           // "logits", "loss", or the name of the parameter whose gradient is compared.
  double relative_error = 0;  // ||actual - expected|| / ||expected||, with the L2 norm.
  double max_abs_error = 0;
  double tolerance = 0;

  /// Returns false if relative_error is NaN.
  [[nodiscard]] bool is_within_tolerance() const { return relative_error <= tolerance; }
};

std::vector<TensorComparison> verify_model(const VerifySettings& settings, const DeviceSettings& device_settings);

}  // namespace kiln
