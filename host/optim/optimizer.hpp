// Records the optimizer's ops and declares its state.
#pragma once

#include "optim/schedule.hpp"
#include "optim/sharding.hpp"

namespace kiln {

struct AdamMoments {
  GroupTensors exp_avg, exp_avg_sq;
};

/// Records gradient clipping and AdamW for this rank's shard, and writes the squared global gradient norm to
/// `grad_norm_squared`. Declares the optimizer state, so call it once per program.
/// Muon stores its momentum in the linear weights' slice of `AdamMoments::exp_avg`.
AdamMoments record_optimizer_step(Program& program, const ParameterRegistry& parameters, OptimizerSharding& sharding,
                                  const Tensor& state, const Tensor& grad_norm_squared, OptimizerKind optimizer_kind);

/// Exponential moving average (EMA) of the weights.
struct EmaState {
  GroupTensors values;
  Tensor ema_update_rate;  // fp32 scalar: the coefficient of the current weights in the EMA update
  GraphId update;
  GraphId swap_weights;  // swaps the EMA with the master weights; run it only between training steps
};

EmaState record_ema(Program& program, const ParameterRegistry& parameters, OptimizerSharding& sharding);

}  // namespace kiln
