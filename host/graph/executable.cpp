#include "graph/executable.hpp"

#include "base/error.hpp"
#include "base/text.hpp"
#include "base/trace_range.hpp"

namespace kiln {

Executable::Executable(Backend& backend, Program program, Plan plan)
    : backend_(backend), program_(std::move(program)), plan_(std::move(plan)) {
  if (const i64 free_bytes = backend.get_free_bytes(); plan_.get_total_bytes() > free_bytes) {
    throw_invalid_input(
        "the memory plan requires {} ({} bytes), but {} has {} ({} bytes) free; use a smaller --micro-batch, --seq or "
        "model",
        format_bytes(plan_.get_total_bytes()), format_count(plan_.get_total_bytes()), backend.get_name(),
        format_bytes(free_bytes), format_count(free_bytes));
  }
  allocation_ = backend.allocate(plan_.get_total_bytes());
  std::byte* const base = allocation_.get();
  for (const i64 offset : plan_.buffer_offsets) buffer_table_.buffers.push_back(base + offset);
  buffer_table_.workspace = base + plan_.persistent_bytes;

  backend.fill(base, 0, plan_.persistent_bytes);
  // Poison the scratch memory: 0xff bytes are NaN in every floating-point type, which exposes uninitialized reads.
  backend.fill(base + plan_.persistent_bytes, 0xff, plan_.scratch_bytes);
  rebind_kernels();
}

void Executable::run_graph(GraphId graph_id) const {
  const TraceRange range(program_.get_graph(graph_id).name.c_str());
  runnables_[graph_id.get_index()]();
}

void Executable::rebind_kernels() {
  std::vector<Runnable> runnables = bind_ops(get_selected_variants(program_, plan_));
  for (Runnable& runnable : runnables) runnable = backend_.capture_graph(std::move(runnable));
  if (!runnables_.empty()) backend_.synchronize();  // queued launches may still use the previous kernels
  runnables_ = std::move(runnables);
}

std::vector<float> Executable::download(const Tensor& tensor) const {
  std::vector<float> values(tensor.size());
  download_async(tensor, std::span(values))();
  return values;
}

std::vector<std::vector<SelectedVariant>> get_selected_variants(const Program& program, const Plan& plan) {
  std::vector<std::vector<SelectedVariant>> op_lists(program.graphs.size());
  for (size_t graph_index = 0; graph_index < op_lists.size(); ++graph_index) {
    const std::vector<OpNode>& nodes = program.graphs[graph_index].nodes;
    for (size_t i = 0; i < nodes.size(); ++i) {
      op_lists[graph_index].push_back(
          {&nodes[i], plan.nodes[graph_index][i].variant, plan.nodes[graph_index][i].workspace_offset});
    }
  }
  return op_lists;
}

}  // namespace kiln
