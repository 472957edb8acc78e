#include "optim/sharding.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kiln {
namespace {

/// A run of adjacent parameters in one group, of which either all or none are linear weights.
struct ContiguousParameters {
  ParameterRange range;
  bool is_indivisible;
  std::vector<i64> sizes;
};

std::vector<ContiguousParameters> group_contiguous_parameters(const ParameterRegistry& parameters) {
  std::vector<ContiguousParameters> runs;
  for (size_t group_index = 0; group_index < ParameterRegistry::kGroupCount; ++group_index) {
    for (const Parameter& parameter : parameters.get_all()) {
      if (parameter.group_index != group_index) continue;
      if (runs.empty() || runs.back().range.group_index != group_index ||
          runs.back().is_indivisible != parameter.is_linear_weight()) {
        runs.push_back({{group_index, parameter.get_element_offset()}, parameter.is_linear_weight()});
      }
      runs.back().range.count += runs.back().sizes.emplace_back(round_up(parameter.master.size(), kAlignment));
    }
  }
  return runs;
}

/// Returns how many of `divisible_count` elements each rank may add to `loads` so that the maximum load is minimized.
std::vector<i64> balance_shards(const std::vector<i64>& loads, i64 divisible_count) {
  const auto compute_capacities = [&](i64 target_load) {
    std::vector<i64> capacities = loads;
    for (i64& capacity : capacities) capacity = std::max<i64>(target_load - capacity, 0);
    return capacities;
  };
  i64 infeasible_load = 0;
  for (i64 stride = i64{1} << 48; stride >= kAlignment; stride /= 2) {
    const std::vector<i64> capacities = compute_capacities(infeasible_load + stride);
    if (std::reduce(capacities.begin(), capacities.end()) < divisible_count) infeasible_load += stride;
  }
  return compute_capacities(infeasible_load + kAlignment);
}

std::vector<ShardedRange> partition_parameters(const ParameterRegistry& parameters, i64 world_size) {
  const std::vector<ContiguousParameters> runs = group_contiguous_parameters(parameters);
  i64 indivisible_count = 0;
  i64 divisible_count = 0;
  for (const ContiguousParameters& run : runs)
    (run.is_indivisible ? indivisible_count : divisible_count) += run.range.count;

  // Until the partial_sum in the last loop, shard_offsets[r + 1] is the element count of rank r.
  std::vector<ShardedRange> sharded_ranges;
  std::vector<i64> loads(world_size);
  i64 assigned_count = 0;
  for (const ContiguousParameters& run : runs) {
    ShardedRange& sharded_range =
        sharded_ranges.emplace_back(ShardedRange{run.range, std::vector<i64>(world_size + 1)});
    if (!run.is_indivisible) continue;
    for (const i64 size : run.sizes) {
      const i64 owner = (assigned_count + size / 2) * world_size / indivisible_count;
      sharded_range.shard_offsets[owner + 1] += size;
      loads[owner] += size;
      assigned_count += size;
    }
  }
  std::vector<i64> capacities = balance_shards(loads, divisible_count);
  for (size_t i = 0; i < runs.size(); ++i) {
    std::vector<i64>& shard_offsets = sharded_ranges[i].shard_offsets;
    for (i64 rank = 0, remaining_count = sharded_ranges[i].count; !runs[i].is_indivisible && rank < world_size;
         ++rank) {
      shard_offsets[rank + 1] = std::min(remaining_count, capacities[rank]);
      capacities[rank] -= shard_offsets[rank + 1];
      remaining_count -= shard_offsets[rank + 1];
    }
    std::partial_sum(shard_offsets.begin(), shard_offsets.end(), shard_offsets.begin());
  }
  return sharded_ranges;
}

Collective make_all_gather(const ShardedRange& sharded_range, const Tensor& buffer) {
  return {Collective::all_gather, sharded_range.slice_buffer(buffer), sharded_range.shard_offsets};
}

}  // namespace

Tensor ParameterRange::slice_buffer(const Tensor& buffer) const {
  if (!buffer) return {};
  return {buffer.buffer_index, offset * get_element_bytes(buffer.dtype), buffer.dtype, 1, count};
}

Tensor ParameterRange::slice_state(const GroupTensors& state) const {
  return ParameterRange{.offset = state_offset, .count = count}.slice_buffer(state[group_index]);
}

ParameterRange ShardedRange::get_shard(i64 rank) const {
  return {group_index, offset + shard_offsets[rank], shard_offsets[rank + 1] - shard_offsets[rank]};
}

ShardedRange ShardedRange::get_subrange(i64 start, i64 max_count) const {
  ShardedRange subrange{{group_index, offset + start, std::min(max_count, count - start)}, shard_offsets};
  for (i64& shard_offset : subrange.shard_offsets)
    shard_offset = std::clamp<i64>(shard_offset - start, 0, subrange.count);
  return subrange;
}

OptimizerSharding::OptimizerSharding(const Program& program, const ParameterRegistry& parameters,
                                     const DataParallelConfig& data_parallel_config)
    : data_parallel_config_(data_parallel_config), groups_(parameters.get_groups()) {
  const auto add_local_range = [&](ParameterRange range) {
    range.state_offset =
        std::exchange(local_element_counts_[range.group_index], local_element_counts_[range.group_index] + range.count);
    if (range.count > 0) local_ranges_.push_back(range);
  };
  if (data_parallel_config.is_sharded()) {
    sharded_ranges_ = partition_parameters(parameters, data_parallel_config.world_size);
    for (const ShardedRange& sharded_range : sharded_ranges_)
      add_local_range(sharded_range.get_shard(data_parallel_config.rank));
  } else {
    for (size_t group_index = 0; group_index < groups_.size(); ++group_index)
      add_local_range({group_index, 0, program.view_buffer(groups_[group_index].master).size()});
  }
}

std::optional<ParameterRange> OptimizerSharding::find_local_range(const Parameter& parameter) const {
  for (const ParameterRange& range : local_ranges_) {
    const i64 offset = std::max(range.offset, parameter.get_element_offset());
    const i64 end = std::min(range.offset + range.count,
                             parameter.get_element_offset() + parameter.view_unpadded(parameter.master).size());
    if (range.group_index != parameter.group_index || end <= offset) continue;
    return ParameterRange{range.group_index, offset, end - offset, range.state_offset + offset - range.offset};
  }
  return std::nullopt;
}

GroupTensors OptimizerSharding::declare_state(Program& program, const std::string& suffix) {
  GroupTensors state;
  for (size_t group_index = 0; group_index < state.size(); ++group_index) {
    state[group_index] = program.create_tensor(groups_[group_index].name + suffix, Lifetime::persistent, DType::f32, 1,
                                               local_element_counts_[group_index]);
  }
  return states_without_gather_.emplace_back(state);
}

void OptimizerSharding::record_all_reduce_sum(Program& program, const Tensor& sum) const {
  if (!data_parallel_config_.is_sharded()) return;
  if (local_ranges_.empty()) program.record_op("totals", FillZero{sum});
  program.record_op("totals", Collective{Collective::all_reduce_sum, sum});
}

void OptimizerSharding::record_weight_all_gather(Program& program, const OpGraph& micro_step) const {
  std::vector<Cast> casts;
  for (const ShardedRange& sharded_range : sharded_ranges_) {
    const ParameterRegistry::Group& group = groups_[sharded_range.group_index];
    const auto reads_master_weights = [&](const OpNode& node) {
      return !find_overlapping_operands(node.op, sharded_range.slice_buffer(group.master)).empty();
    };
    const bool needs_master_weights =
        std::any_of(micro_step.nodes.begin(), micro_step.nodes.end(), reads_master_weights);
    program.record_op("weights", make_all_gather(sharded_range, needs_master_weights || !group.compute_weight
                                                                    ? group.master
                                                                    : group.compute_weight));
    if (needs_master_weights && group.compute_weight)
      casts.push_back({sharded_range.slice_buffer(group.master), sharded_range.slice_buffer(group.compute_weight)});
  }
  for (const Cast& cast : casts) program.record_op("weights", cast);
}

void OptimizerSharding::record_master_all_gather(Program& program) const {
  for (const ShardedRange& sharded_range : sharded_ranges_)
    program.record_op("weights", make_all_gather(sharded_range, groups_[sharded_range.group_index].master));
}

void OptimizerSharding::record_gather_graph(Program& program, size_t group_index, const Tensor& result,
                                            const GroupTensors* state) {
  const int sharded_buffer = (state != nullptr ? (*state)[group_index] : result).buffer_index;
  const std::string name = program.buffers[sharded_buffer].name;
  gather_graphs_[sharded_buffer] = {program.begin_graph("gather " + name), program.view_buffer(result)};
  for (const ParameterRange& range : local_ranges_) {
    if (state != nullptr && range.group_index == group_index)
      program.record_op(name, Cast{range.slice_state(*state), range.slice_buffer(result)});
  }
  for (const ShardedRange& sharded_range : sharded_ranges_) {
    if (sharded_range.group_index == group_index) program.record_op(name, make_all_gather(sharded_range, result));
  }
}

void OptimizerSharding::record_gather_graphs(Program& program) {
  if (!data_parallel_config_.is_sharded()) return;
  if (gather_graphs_.empty()) {
    for (size_t group_index = 0; group_index < groups_.size(); ++group_index)
      record_gather_graph(program, group_index, groups_[group_index].master, nullptr);
    // State is gathered into the gradient buffers, which are unused between steps. They are zeroed afterward, because
    // gradient elements that no op writes must be zero.
    zero_gradients_graph_ = program.begin_graph("zero_gradients");
    for (const ParameterRegistry::Group& group : groups_)
      program.record_op(group.name, FillZero{program.view_buffer(group.gradient)});
  }
  for (const GroupTensors& state : std::exchange(states_without_gather_, {})) {
    for (size_t group_index = 0; group_index < groups_.size(); ++group_index)
      record_gather_graph(program, group_index, groups_[group_index].gradient, &state);
  }
}

std::vector<Tensor> find_overlapping_operands(Op op, const Tensor& tensor) {
  std::vector<Tensor> overlapping;
  for (const Operand& operand : get_operands(op)) {
    const Tensor& other = *operand.tensor;
    if (other.buffer_index == tensor.buffer_index && other.offset < tensor.offset + tensor.get_size_bytes() &&
        tensor.offset < other.offset + other.get_size_bytes()) {
      overlapping.push_back(other);
    }
  }
  return overlapping;
}

}  // namespace kiln
