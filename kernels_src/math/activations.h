// The elementwise activation functions and their derivatives. To add one, add an enumerator in abi/activation.h, an
// entry in kActivationNames and a case in apply_activation().
#pragma once

#include "abi/activation.h"
#include "math/scalar.h"

namespace kiln {

struct ActivationName {
  const char* name;
  Activation activation;
};

/// The values of `activation_function` in a Hugging Face config. kiln writes the first name of each activation.
constexpr ActivationName kActivationNames[] = {
    {"gelu_new", Activation::gelu_tanh},
    {"gelu_pytorch_tanh", Activation::gelu_tanh},
    {"gelu_python_tanh", Activation::gelu_tanh},
    {"gelu_fast", Activation::gelu_tanh},
    {"gelu_accurate", Activation::gelu_tanh},
    {"gelu", Activation::gelu_erf},
    {"gelu_python", Activation::gelu_erf},
    {"gelu_10", Activation::gelu_clipped},
    {"quick_gelu", Activation::quick_gelu},
    {"silu", Activation::silu},
    {"swish", Activation::silu},
    {"mish", Activation::mish},
    {"hardswish", Activation::hardswish},
    {"relu", Activation::relu},
    {"relu2", Activation::relu2},
    {"relu6", Activation::relu6},
    {"leaky_relu", Activation::leaky_relu},
    {"sigmoid", Activation::sigmoid},
    {"tanh", Activation::tanh},
    {"laplace", Activation::laplace},
    {"sqrtsoftplus", Activation::sqrt_softplus},
    {"linear", Activation::linear},
};

/// A function's value and derivative at one input. The compiler eliminates whichever member a caller does not use.
struct ActivationResult {
  float value, derivative;
};

inline ActivationResult sigmoid(float x) {
  const float value = fast_divide(1, 1 + fast_exp(-clamp_scalar(x, -80, 80)));
  return {value, value * (1 - value)};
}

inline ActivationResult normal_cdf(float x) {
  const float clamped_x = clamp_scalar(x, -13, 13);
  return {0.5F + 0.5F * erff(x * 0.70710678F), 0.39894228F * fast_exp(-0.5F * clamped_x * clamped_x)};
}

inline ActivationResult softplus(float x) {
  return {x > 20 ? x : log1pf(fast_exp(clamp_scalar(x, -80, 20))), sigmoid(x).value};
}

/// The value and derivative of outer(inner(x)), where `outer` was evaluated at inner(x).
inline ActivationResult apply_chain_rule(ActivationResult outer, float inner_derivative) {
  return {outer.value, outer.derivative * inner_derivative};
}

/// x * gate(x)
inline ActivationResult apply_gate(float x, ActivationResult gate) {
  return {x * gate.value, gate.value + x * gate.derivative};
}

inline ActivationResult clamp_result(ActivationResult f, float low, float high) {
  return {clamp_scalar(f.value, low, high), f.value > low && f.value < high ? f.derivative : 0};
}

inline ActivationResult hyperbolic_tangent(float x) {
  const ActivationResult sigmoid_2x = sigmoid(2 * x);
  return {2 * sigmoid_2x.value - 1, 4 * sigmoid_2x.derivative};
}

/// (1 + tanh(x)) / 2. tanh.approx.f32 is accurate to 11 bits, which is sufficient for a result rounded to bf16.
inline float tanh_to_unit_interval(float x) {
#ifdef __CUDACC_RTC__
  if constexpr (sizeof(Element) == 2) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return 0.5F * x + 0.5F;
  }
#endif
  return sigmoid(2 * x).value;
}

inline ActivationResult apply_activation(Activation activation, float x) {
  switch (activation) {
    case Activation::gelu_tanh: {
      // The gate saturates for |x| > 10, so x^2 is clamped there to keep x^3 from overflowing.
      const float square = x * x < 100 ? x * x : 100;
      const float gate = tanh_to_unit_interval(x * (0.79788456F + 0.035677408F * square));
      const float value = x * gate;
      return {value, gate + (value - value * gate) * (1.5957691F + 0.21406445F * square)};
    }
    case Activation::gelu_erf:
      return apply_gate(x, normal_cdf(x));
    case Activation::gelu_clipped:
      return clamp_result(apply_gate(x, normal_cdf(x)), -10, 10);
    case Activation::quick_gelu:
      return apply_gate(x, apply_chain_rule(sigmoid(1.702F * x), 1.702F));
    case Activation::silu:
      return apply_gate(x, sigmoid(x));
    case Activation::mish: {
      const ActivationResult softplus_x = softplus(x);
      return apply_gate(x, apply_chain_rule(hyperbolic_tangent(softplus_x.value), softplus_x.derivative));
    }
    case Activation::hardswish:
      return apply_gate(x, clamp_result({x / 6 + 0.5F, 1.0F / 6}, 0, 1));
    case Activation::relu:
      return x <= 0 ? ActivationResult{0, 0} : ActivationResult{x, 1};
    case Activation::relu2:
      return x <= 0 ? ActivationResult{0, 0} : ActivationResult{x * x, 2 * x};
    case Activation::relu6:
      return clamp_result({x, 1}, 0, 6);
    case Activation::leaky_relu:
      return x <= 0 ? ActivationResult{0.01F * x, 0.01F} : ActivationResult{x, 1};
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:
      return hyperbolic_tangent(x);
    case Activation::laplace:
      return apply_chain_rule(normal_cdf((x - 0.707107F) / 0.282095F), 1 / 0.282095F);
    case Activation::sqrt_softplus: {
      const ActivationResult softplus_x = softplus(x);
      const float root = sqrtf(softplus_x.value);
      return {root, softplus_x.derivative / (2 * root)};
    }
    default:
      return {x, 1};
  }
}

/// The soft cap on logits, cap * tanh(logit / cap).
class LogitSoftCap {
 public:
  explicit LogitSoftCap(float cap) : cap_(cap), inverse_cap_(1 / cap) {}

  float operator()(float logit) const { return cap_ * (2 * tanh_to_unit_interval(logit * inverse_cap_) - 1); }

  /// The derivative as a function of the output. It is 0 for -infinity, which marks a padding column.
  float compute_derivative(float capped_logit) const {
    return clamp_scalar(1 - capped_logit * capped_logit * (inverse_cap_ * inverse_cap_), 0, 1);
  }

 private:
  float cap_, inverse_cap_;
};

}  // namespace kiln
