#pragma once

#include <span>

namespace kiln {

/// Throws the error for NaN or infinite logits, from which no token can be selected.
[[noreturn]] void throw_non_finite_logits_error();

/// Replaces `logits` with log-probabilities. Throws if a logit is not finite.
void apply_log_softmax(std::span<float> logits);

}  // namespace kiln
