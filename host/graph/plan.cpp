#include "graph/plan.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"

namespace kiln {
namespace {

/// Best-fit offset allocator. It grows at the end when no free block is large enough.
class Arena {
 public:
  i64 allocate(i64 bytes) {
    auto best = free_blocks_.end();
    for (auto block = free_blocks_.begin(); block != free_blocks_.end(); ++block) {
      if (block->second >= bytes && (best == free_blocks_.end() || block->second < best->second)) best = block;
    }
    if (best == free_blocks_.end()) {
      end_offset_ += bytes;
      peak_bytes_ = std::max(peak_bytes_, end_offset_);
      return end_offset_ - bytes;
    }
    const auto [offset, size] = *best;
    free_blocks_.erase(best);
    if (size > bytes) free_blocks_[offset + bytes] = size - bytes;
    return offset;
  }

  void free(i64 offset, i64 bytes) {
    if (const auto next_block = free_blocks_.extract(offset + bytes)) bytes += next_block.mapped();
    if (auto previous_block = free_blocks_.lower_bound(offset); previous_block != free_blocks_.begin()) {
      if (--previous_block; previous_block->first + previous_block->second == offset) {
        offset = previous_block->first;
        bytes += previous_block->second;
        free_blocks_.erase(previous_block);
      }
    }
    if (offset + bytes == end_offset_) {
      end_offset_ = offset;
    } else {
      free_blocks_[offset] = bytes;
    }
  }

  [[nodiscard]] i64 get_peak_bytes() const { return peak_bytes_; }

 private:
  std::map<i64, i64> free_blocks_;  // offset -> size in bytes
  i64 end_offset_ = 0;
  i64 peak_bytes_ = 0;
};

VariantSupport select_variant(const OpNode& node, const VariantRegistry& registry) {
  std::string unsupported_reasons;
  for (const VariantSupport& support : registry(node.op)) {
    if (support.unsupported_reason.empty()) return support;
    unsupported_reasons += fmt::format("; {} {}", support.variant, support.unsupported_reason);
  }
  throw_invalid_input("{}: no variant of {} supports this op{}", node.label, get_name(node.op), unsupported_reasons);
}

/// Number of nodes by which a side-stream op extends its live ranges, so that it finishes before its memory is reused.
constexpr size_t kSideStreamReuseDelay = 24;

void plan_graph(const Program& program, const OpGraph& graph, const VariantRegistry& registry, Plan& plan) {
  struct LiveRange {
    i64* offset;
    i64 base_offset;  // added to the arena offset: persistent_bytes for a buffer, 0 for a workspace
    i64 bytes;
    size_t first_node, last_node;
  };
  std::vector<Plan::NodePlan>& node_plans = plan.nodes.emplace_back(graph.nodes.size());
  std::vector<LiveRange> live_ranges;
  std::map<int, size_t> range_indices;  // buffer -> index in live_ranges
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const VariantSupport support = select_variant(graph.nodes[i], registry);
    node_plans[i].variant = support.variant;
    const size_t last_node = support.uses_side_stream ? i + kSideStreamReuseDelay : i;
    Op op = graph.nodes[i].op;
    for (const Operand& operand : get_operands(op)) {
      const int buffer = operand.tensor->buffer_index;
      if (program.buffers[buffer].lifetime != Lifetime::temporary) continue;
      const auto [entry, is_new] = range_indices.try_emplace(buffer, live_ranges.size());
      if (is_new)
        live_ranges.push_back(
            {&plan.buffer_offsets[buffer], plan.persistent_bytes, program.buffers[buffer].bytes, i, i});
      live_ranges[entry->second].last_node = std::max(live_ranges[entry->second].last_node, last_node);
    }
    if (support.workspace_bytes > 0)
      live_ranges.push_back({&node_plans[i].workspace_offset, 0, support.workspace_bytes, i, last_node});
  }

  Arena arena;
  std::multimap<size_t, std::pair<i64, i64>> live_allocations;  // last_node -> (offset, bytes)
  for (const LiveRange& range : live_ranges) {
    for (; !live_allocations.empty() && live_allocations.begin()->first < range.first_node;
         live_allocations.erase(live_allocations.begin())) {
      arena.free(live_allocations.begin()->second.first, live_allocations.begin()->second.second);
    }
    const i64 bytes = round_up(range.bytes, kAlignment);
    const i64 offset = arena.allocate(bytes);
    *range.offset = range.base_offset + offset;
    live_allocations.insert({range.last_node, {offset, bytes}});
  }
  plan.scratch_bytes = std::max(plan.scratch_bytes, arena.get_peak_bytes());
}

}  // namespace

Plan make_plan(const Program& program, const VariantRegistry& registry) {
  Plan plan;
  for (const Buffer& buffer : program.buffers) {
    plan.buffer_offsets.push_back(plan.persistent_bytes);
    if (buffer.lifetime == Lifetime::persistent) plan.persistent_bytes += round_up(buffer.bytes, kAlignment);
  }
  for (const OpGraph& graph : program.graphs) plan_graph(program, graph, registry, plan);
  return plan;
}

VariantRegistry prioritize_variants(VariantRegistry registry, std::vector<std::string> variants) {
  return [registry = std::move(registry), variants = std::move(variants)](const Op& op) {
    std::vector<VariantSupport> supports = registry(op);
    std::stable_partition(supports.begin(), supports.end(), [&](const VariantSupport& support) {
      return std::find(variants.begin(), variants.end(), support.variant) != variants.end();
    });
    return supports;
  };
}

}  // namespace kiln
