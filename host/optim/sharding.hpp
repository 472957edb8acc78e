// ZeRO stage 1: assigns each parameter element to the rank that updates it and holds its optimizer state.
//
// Linear weights are assigned in order and never split, so that an optimizer such as Muon can process complete
// matrices. Embeddings and vectors are then split at whichever offsets balance the element counts of the ranks.
#pragma once

#include <map>
#include <optional>

#include "graph/parameters.hpp"
#include "optim/data_parallel_config.hpp"

namespace kiln {

/// One fp32 buffer per parameter group.
using GroupTensors = std::array<Tensor, ParameterRegistry::kGroupCount>;

/// A contiguous range of elements within one parameter group.
struct ParameterRange {
  size_t group_index = 0;
  i64 offset = 0;
  i64 count = 0;
  i64 state_offset = 0;  // offset in this rank's optimizer state; valid only for a local range

  /// Returns the range's view of `buffer`, which has the layout of the master weights. Absent if `buffer` is absent.
  [[nodiscard]] Tensor slice_buffer(const Tensor& buffer) const;

  /// Returns the range's view of buffers from OptimizerSharding::declare_state.
  [[nodiscard]] Tensor slice_state(const GroupTensors& state) const;
};

/// A range of which rank r owns the elements [shard_offsets[r], shard_offsets[r + 1]), relative to `offset`.
struct ShardedRange : ParameterRange {
  std::vector<i64> shard_offsets;

  [[nodiscard]] ParameterRange get_shard(i64 rank) const;

  /// Returns up to `max_count` elements from `start`, with the same owning ranks.
  [[nodiscard]] ShardedRange get_subrange(i64 start, i64 max_count) const;
};

class OptimizerSharding {
 public:
  /// A graph that all-gathers the shards of a buffer into `result`, in the layout of the master weights.
  struct GatherGraph {
    GraphId graph_id;
    Tensor result;
  };

  OptimizerSharding() = default;

  /// All parameters must already be declared.
  OptimizerSharding(const Program& program, const ParameterRegistry& parameters,
                    const DataParallelConfig& data_parallel_config);

  [[nodiscard]] const DataParallelConfig& get_data_parallel_config() const { return data_parallel_config_; }

  /// Returns ranges that cover all parameters, or none if sharding is disabled.
  [[nodiscard]] const std::vector<ShardedRange>& get_sharded_ranges() const { return sharded_ranges_; }

  /// Returns the ranges that this rank updates. Without sharding, these are the entire groups.
  [[nodiscard]] const std::vector<ParameterRange>& get_local_ranges() const { return local_ranges_; }

  /// Returns the elements of `parameter` that this rank updates, excluding padding. A linear weight is never split.
  [[nodiscard]] std::optional<ParameterRange> find_local_range(const Parameter& parameter) const;

  /// Declares optimizer state with one fp32 element per element of the local ranges.
  GroupTensors declare_state(Program& program, const std::string& suffix);

  /// Records an all-reduce that turns `sum` over the local ranges into a sum over all parameters.
  void record_all_reduce_sum(Program& program, const Tensor& sum) const;

  /// Records the all-gather of the weights after the optimizer ops, in the dtypes that `micro_step` reads. In bf16,
  /// most master weights are then stale on all ranks except their owner.
  void record_weight_all_gather(Program& program, const OpGraph& micro_step) const;

  void record_master_all_gather(Program& program) const;

  /// Records a gather graph for each sharded buffer that does not have one yet.
  void record_gather_graphs(Program& program);

  /// Keyed by the buffer of the sharded master weights or state. Run the zero_gradients graph after reading a result.
  [[nodiscard]] const std::map<int, GatherGraph>& get_gather_graphs() const { return gather_graphs_; }
  [[nodiscard]] GraphId get_zero_gradients_graph() const { return zero_gradients_graph_; }

 private:
  void record_gather_graph(Program& program, size_t group_index, const Tensor& result, const GroupTensors* state);

  DataParallelConfig data_parallel_config_;
  std::array<ParameterRegistry::Group, ParameterRegistry::kGroupCount> groups_;
  std::vector<ShardedRange> sharded_ranges_;
  std::vector<ParameterRange> local_ranges_;
  std::array<i64, ParameterRegistry::kGroupCount> local_element_counts_{};
  std::vector<GroupTensors> states_without_gather_;
  std::map<int, GatherGraph> gather_graphs_;
  GraphId zero_gradients_graph_;
};

/// Returns the operands of `op` whose memory overlaps `tensor`.
std::vector<Tensor> find_overlapping_operands(Op op, const Tensor& tensor);

}  // namespace kiln
