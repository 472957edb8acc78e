// Gradient clipping and the AdamW update of one weight, as PyTorch defines them.
#pragma once

#include "abi/common.h"
#include "math/scalar.h"

namespace kiln {

inline float compute_clip_coefficient(const StepState& state, float grad_norm_squared) {
  return state.max_grad_norm > 0 ? clamp_scalar(state.max_grad_norm / (sqrtf(grad_norm_squared) + 1e-6F), 0, 1) : 1;
}

class AdamWRule {
 public:
  AdamWRule(const StepState& state, float grad_norm_squared, bool use_weight_decay)
      : clip_coefficient_(compute_clip_coefficient(state, grad_norm_squared)),
        beta1_(state.beta1),
        beta2_(state.beta2),
        epsilon_(state.epsilon),
        decay_factor_(use_weight_decay ? 1 - state.learning_rate * state.weight_decay : 1),
        step_size_(state.learning_rate / state.bias_correction1),
        inv_sqrt_bias_correction2_(1 / sqrtf(state.bias_correction2)) {}

  /// The update is skipped if this is false, because infinite or NaN gradients would corrupt the weights.
  static bool is_gradient_finite(float grad_norm_squared) { return grad_norm_squared <= 3.4e38F; }

  void update_weight(float& weight, float& exp_avg, float& exp_avg_sq, float gradient) const {
    const float clipped_gradient = gradient * clip_coefficient_;
    exp_avg = beta1_ * exp_avg + (1 - beta1_) * clipped_gradient;
    exp_avg_sq = beta2_ * exp_avg_sq + (1 - beta2_) * clipped_gradient * clipped_gradient;
    weight = weight * decay_factor_ -
             step_size_ * fast_divide(exp_avg, sqrtf(exp_avg_sq) * inv_sqrt_bias_correction2_ + epsilon_);
  }

 private:
  float clip_coefficient_, beta1_, beta2_, epsilon_, decay_factor_, step_size_, inv_sqrt_bias_correction2_;
};

}  // namespace kiln
