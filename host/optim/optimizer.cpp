#include "optim/optimizer.hpp"

#include <algorithm>

#include "optim/muon.hpp"

namespace kiln {
namespace {

std::vector<MuonMatrix> collect_muon_matrices(const ParameterRegistry& parameters, const OptimizerSharding& sharding,
                                              const GroupTensors& momentum) {
  std::vector<MuonMatrix> matrices;
  for (const Parameter& parameter : parameters.get_all()) {
    const std::optional<ParameterRange> range = sharding.find_local_range(parameter);
    if (range && parameter.is_linear_weight()) matrices.push_back({&parameter, range->slice_state(momentum)});
  }
  return matrices;
}

/// Returns the local ranges that AdamW updates when Muon is enabled: the embeddings, the LM head and the vectors.
std::vector<ParameterRange> collect_non_muon_ranges(const ParameterRegistry& parameters,
                                                    const OptimizerSharding& sharding) {
  std::vector<ParameterRange> ranges;
  for (const Parameter& parameter : parameters.get_all()) {
    const std::optional<ParameterRange> range = sharding.find_local_range(parameter);
    if (range && parameter.is_matrix() && !parameter.is_linear_weight()) ranges.push_back(*range);
  }
  std::copy_if(sharding.get_local_ranges().begin(), sharding.get_local_ranges().end(), std::back_inserter(ranges),
               [](const ParameterRange& range) { return range.group_index == ParameterRegistry::kVectorGroupIndex; });
  return ranges;
}

}  // namespace

AdamMoments record_optimizer_step(Program& program, const ParameterRegistry& parameters, OptimizerSharding& sharding,
                                  const Tensor& state, const Tensor& grad_norm_squared, OptimizerKind optimizer_kind) {
  const std::vector<ParameterRange>& ranges = sharding.get_local_ranges();
  for (const ParameterRange& range : ranges) {
    const ParameterRegistry::Group& group = parameters.get_groups()[range.group_index];
    program.record_op(group.name, Sum{.values = range.slice_buffer(group.gradient),
                                      .total = grad_norm_squared,
                                      .sum_squares = true,
                                      .accumulate = &range != &ranges.front()});
  }
  sharding.record_all_reduce_sum(program, grad_norm_squared);
  const AdamMoments moments{sharding.declare_state(program, ".adam_mean"),
                            sharding.declare_state(program, ".adam_variance")};
  const bool is_muon = optimizer_kind == OptimizerKind::muon;
  if (is_muon)
    record_muon_update(program, collect_muon_matrices(parameters, sharding, moments.exp_avg), state, grad_norm_squared);
  for (const ParameterRange& range : is_muon ? collect_non_muon_ranges(parameters, sharding) : ranges) {
    const ParameterRegistry::Group& group = parameters.get_groups()[range.group_index];
    program.record_op(group.name, AdamW{.weights = range.slice_buffer(group.master),
                                        .compute_weights = range.slice_buffer(group.compute_weight),
                                        .gradients = range.slice_buffer(group.gradient),
                                        .exp_avg = range.slice_state(moments.exp_avg),
                                        .exp_avg_sq = range.slice_state(moments.exp_avg_sq),
                                        .grad_norm_squared = grad_norm_squared,
                                        .state = state,
                                        .use_weight_decay = group.use_weight_decay});
  }
  return moments;
}

EmaState record_ema(Program& program, const ParameterRegistry& parameters, OptimizerSharding& sharding) {
  EmaState ema{.values = sharding.declare_state(program, ".average"),
               .ema_update_rate = program.create_tensor("average_share", Lifetime::persistent, DType::f32, 1, 1)};
  const auto& groups = parameters.get_groups();
  ema.update = program.begin_graph("ema_update");
  for (const ParameterRange& range : sharding.get_local_ranges()) {
    program.record_op(groups[range.group_index].name,
                      EmaUpdate{.weights = range.slice_buffer(groups[range.group_index].master),
                                .ema = range.slice_state(ema.values),
                                .ema_update_rate = ema.ema_update_rate});
  }

  ema.swap_weights = program.begin_graph("ema_swap_weights");
  for (const ParameterRange& range : sharding.get_local_ranges()) {
    // The gradient buffer is unused between steps. It is zeroed afterward, as elements that no op writes must be zero.
    const Tensor weights = range.slice_buffer(groups[range.group_index].master);
    const Tensor swap_buffer = range.slice_buffer(groups[range.group_index].gradient);
    program.record_op(groups[range.group_index].name, Cast{weights, swap_buffer});
    program.record_op(groups[range.group_index].name, Cast{range.slice_state(ema.values), weights});
    program.record_op(groups[range.group_index].name, Cast{swap_buffer, range.slice_state(ema.values)});
    program.record_op(groups[range.group_index].name, FillZero{swap_buffer});
  }
  sharding.record_master_all_gather(program);
  parameters.record_cast_weights(program);
  return ema;
}

}  // namespace kiln
