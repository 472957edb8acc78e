// Selects the cases for the kernel tools: a model's ops or edge-case shapes, filtered by name.
#pragma once

#include "kernel_tools/op_cases.hpp"
#include "runtime/micro_batch_planner.hpp"

namespace kiln {

/// Returns whether `text` contains one of `name_filters`. An empty list matches everything.
bool matches_filter(const std::vector<std::string>& name_filters, std::string_view text);

/// Returns the kernels that `op_case` launches; empty on the CPU.
std::vector<cuda::KernelSpec> get_case_kernels(const OpCase& op_case, const Device& device);

/// Keeps the cases whose name, or one of whose kernel paths, matches `name_filters`. Throws if a filter matches
/// nothing.
std::vector<OpCase> filter_cases(std::vector<OpCase> cases, const std::vector<std::string>& name_filters,
                                 const Device& device);

/// Returns the ops of one training step in execution order, with the variants that training selects.
std::vector<OpCase> make_training_step_cases(const TrainingProgram& training_program, const Device& device,
                                             i64 micro_batch_count = 1);

/// Returns the ops of one decode step, with the batch size and the maximum sequence length given by `shape`.
std::vector<OpCase> make_decode_step_cases(const ModelConfig& model_config, const BatchShape& shape,
                                           const Device& device);

struct CountedCase : OpCase {
  i64 call_count = 0;  // per step
};

/// Returns each distinct op of a step with each variant that supports it. An unselected variant has `call_count` 0.
std::vector<CountedCase> count_distinct_cases(const std::vector<OpCase>& selected_cases,
                                              const std::vector<std::string>& name_filters, const Device& device);

}  // namespace kiln
