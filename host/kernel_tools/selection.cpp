#include "kernel_tools/selection.hpp"

#include <set>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cpu/backend.hpp"
#include "cuda/lowering/registry.hpp"
#include "inference/decoder.hpp"

namespace kiln {
namespace {

/// Returns whether `a` and `b` are the same op with the same shapes and dtypes, ignoring addresses.
bool is_same_computation(const OpNode& a, const OpNode& b) {
  return a.op.index() == b.op.index() && format_operands(a.op) == format_operands(b.op);
}

void append_selected_cases(const OpGraph& graph, const Device& device, std::vector<OpCase>& cases) {
  for (const OpNode& node : graph.nodes) cases.push_back(enumerate_cases({node}, device.variant_registry).at(0));
}

}  // namespace

bool matches_filter(const std::vector<std::string>& name_filters, std::string_view text) {
  // Shell completion prefixes a kernel's path with the override directory, so that form matches too.
  return name_filters.empty() || std::any_of(name_filters.begin(), name_filters.end(), [&](const std::string& filter) {
           return text.find(filter) != text.npos || filter.ends_with('/' + std::string(text));
         });
}

std::vector<cuda::KernelSpec> get_case_kernels(const OpCase& op_case, const Device& device) {
  if (!device.compiler) return {};
  return cuda::collect_kernel_specs({{{&op_case.node, op_case.variant}}}, device.compiler->target);
}

std::vector<OpCase> filter_cases(std::vector<OpCase> cases, const std::vector<std::string>& name_filters,
                                 const Device& device) {
  std::set<std::string> known_names;
  std::set<std::string> unmatched_filters(name_filters.begin(), name_filters.end());
  const auto match_and_record = [&](std::string_view text) {
    std::erase_if(unmatched_filters, [&](const std::string& filter) { return matches_filter({filter}, text); });
    return matches_filter(name_filters, text);
  };
  std::erase_if(cases, [&](const OpCase& op_case) {
    if (op_case.variant == cpu::kReferenceVariant) return true;
    bool is_selected = match_and_record(*known_names.insert(op_case.get_name()).first);
    for (const cuda::KernelSpec& kernel : get_case_kernels(op_case, device)) {
      known_names.insert(kernel.get_name());
      is_selected = match_and_record(kernel.source_path) || is_selected;
    }
    return !is_selected;
  });
  for (const std::string& filter : unmatched_filters)
    throw_invalid_input("no op, variant or kernel matches {}; {}", filter,
                        format_suggestion(filter, {known_names.begin(), known_names.end()}));
  return cases;
}

std::vector<OpCase> make_training_step_cases(const TrainingProgram& training_program, const Device& device,
                                             i64 micro_batch_count) {
  std::vector<OpCase> cases;
  for (const GraphId graph_id : training_program.get_training_step_graphs(micro_batch_count)) {
    append_selected_cases(training_program.program.get_graph(graph_id), device, cases);
  }
  return cases;
}

std::vector<OpCase> make_decode_step_cases(const ModelConfig& model_config, const BatchShape& shape,
                                           const Device& device) {
  // Set a repetition penalty so that its op is included.
  const DecodeLimits limits{.slot_count = shape.batch_size,
                            .prompt_lengths = {shape.seq_len},
                            .sampler_config = SamplerConfig{{.repetition_penalty = 1.1}, model_config.vocab_size}};
  const DecodePlan decode_plan = plan_decoding(model_config, limits, device);
  std::vector<OpCase> cases;
  append_selected_cases(decode_plan.decode_program.program.get_graph(decode_plan.decode_program.decode_step), device,
                        cases);
  return cases;
}

std::vector<CountedCase> count_distinct_cases(const std::vector<OpCase>& selected_cases,
                                              const std::vector<std::string>& name_filters, const Device& device) {
  std::vector<OpNode> distinct_nodes;
  for (const OpCase& op_case : selected_cases) {
    const auto is_same = [&](const OpNode& node) { return is_same_computation(node, op_case.node); };
    if (std::none_of(distinct_nodes.begin(), distinct_nodes.end(), is_same)) distinct_nodes.push_back(op_case.node);
  }
  std::vector<CountedCase> counted_cases;
  for (const OpCase& op_case :
       filter_cases(enumerate_cases(distinct_nodes, device.variant_registry), name_filters, device)) {
    const auto is_same = [&](const OpCase& other) {
      return other.variant == op_case.variant && is_same_computation(other.node, op_case.node);
    };
    counted_cases.push_back({op_case, std::count_if(selected_cases.begin(), selected_cases.end(), is_same)});
  }
  return counted_cases;
}

}  // namespace kiln
