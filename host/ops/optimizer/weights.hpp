// The ops that initialize and update parameters.
#pragma once

#include "ops/tensor.hpp"

namespace kiln {

/// values[i] = mean + stddev * random_normal(rng_key, i)
struct InitNormal {
  static constexpr std::string_view name = "init_normal";
  Tensor values;
  u64 rng_key = 0;
  float mean = 0;
  float stddev = 0;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const InitNormal&) const = default;
};

struct FillZero {
  static constexpr std::string_view name = "fill_zero";
  Tensor values;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const FillZero&) const = default;
};

/// Copies `source` to `destination`, converting between fp32 and bf16 if their dtypes differ.
struct Cast {
  static constexpr std::string_view name = "cast";
  Tensor source, destination;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  bool operator==(const Cast&) const = default;
};

/// Clips the gradients by the global gradient norm and applies an AdamW update to one parameter group.
struct AdamW {
  static constexpr std::string_view name = "adamw";
  Tensor weights;
  Tensor compute_weights;  // optional: a copy of weights in the compute dtype
  Tensor gradients, exp_avg, exp_avg_sq;
  Tensor grad_norm_squared, state;
  bool use_weight_decay = false;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_inputs(const BufferTable& memory) const;
  bool operator==(const AdamW&) const = default;
};

}  // namespace kiln
