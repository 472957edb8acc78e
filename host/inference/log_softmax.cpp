#include "inference/log_softmax.hpp"

#include "base/error.hpp"
#include "cpu/simd.hpp"

namespace kiln {

void throw_non_finite_logits_error() {
  throw_runtime_error("the model's logits are not finite; its weights may be corrupted");
}

void apply_log_softmax(std::span<float> logits) {
  const auto compute_log_softmax = [x = logits.data()](i64 count) {
    if (cpu::simd_sum(count, [=](i64 i) { return 0 * x[i]; }) != 0) throw_non_finite_logits_error();
    const float max_logit = cpu::simd_max(x, count);
    const float log_sum_exp = std::log(cpu::simd_sum(count, [=](i64 i) { return cpu::exp_clamped(x[i] - max_logit); }));
    cpu::simd_for(count, [=](i64 i) { x[i] = x[i] - max_logit - log_sum_exp; });
  };
  cpu::dispatch_simd(compute_log_softmax, std::ssize(logits));
}

}  // namespace kiln
