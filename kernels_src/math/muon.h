// Muon: Nesterov momentum, then an update along the orthogonalized momentum, whose singular values are all about 1.
#pragma once

#include "math/adamw.h"

namespace kiln {

/// Each Newton-Schulz iteration maps a singular value s to a s + b s^3 + c s^5. The coefficients are Keller Jordan's.
constexpr int kNewtonSchulzSteps = 5;
constexpr float kNewtonSchulzA = 3.4445F;
constexpr float kNewtonSchulzB = -4.775F;
constexpr float kNewtonSchulzC = 2.0315F;

class MuonRule {
 public:
  MuonRule(const StepState& state, float grad_norm_squared)
      : is_gradient_finite_(AdamWRule::is_gradient_finite(grad_norm_squared)),
        clip_coefficient_(compute_clip_coefficient(state, grad_norm_squared)),
        beta_(state.muon_momentum),
        learning_rate_(state.muon_learning_rate),
        decay_factor_(1 - state.muon_learning_rate * state.weight_decay) {}

  /// Updates `momentum` and returns the element of the direction to orthogonalize.
  float compute_direction(float& momentum, float gradient) const {
    if (!is_gradient_finite_) return 0;
    const float gradient_term = (1 - beta_) * clip_coefficient_ * gradient;
    momentum = beta_ * momentum + gradient_term;
    return beta_ * momentum + gradient_term;
  }

  /// 1 / the Frobenius norm. Newton-Schulz requires singular values of at most 1.
  static float compute_inverse_norm(float sum_of_squares) { return 1 / (sqrtf(sum_of_squares) + 1e-7F); }

  float compute_updated_weight(float weight, float direction) const {
    return is_gradient_finite_ ? weight * decay_factor_ - learning_rate_ * direction : weight;
  }

 private:
  bool is_gradient_finite_;
  float clip_coefficient_, beta_, learning_rate_, decay_factor_;
};

}  // namespace kiln
