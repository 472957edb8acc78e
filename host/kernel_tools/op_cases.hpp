// The ops that the kernel tools check and time. They are recorded from real programs, so a new variant needs no
// dedicated test code.
#pragma once

#include "graph/backend.hpp"
#include "model/training_program.hpp"

namespace kiln {

/// One op paired with one variant that implements it.
struct OpCase {
  OpNode node;
  std::string_view variant;
  i64 workspace_bytes = 0;

  /// Returns "op/variant", such as "attention/flash_mma".
  [[nodiscard]] std::string get_name() const;
};

/// A model config and a batch shape from which to record ops.
struct Workload {
  ModelConfig model_config;
  i64 batch_size = 0;
  i64 seq_len = 0;
  OptimizerKind optimizer_kind = OptimizerKind::adamw;
};

/// Returns small models whose dimensions are just off the tile, vector and chunk sizes, and which together use every
/// architecture option. With `fp8`, returns only those that are suitable for FP8.
std::vector<Workload> make_edge_case_workloads(bool fp8);

/// Returns one node per distinct op in training and generation; with `fp8`, in FP8 training only. The ops that convert
/// or compress gradients for communication are always included, at one small size.
std::vector<OpNode> collect_distinct_nodes(const std::vector<Workload>& workloads, const std::vector<DType>& precisions,
                                           bool fp8 = false);

/// Returns a case for every variant that supports each of `nodes`.
std::vector<OpCase> enumerate_cases(const std::vector<OpNode>& nodes, const VariantRegistry& registry);

/// The result holds pointers into `cases`.
std::vector<SelectedVariant> to_selected_variants(const std::vector<OpCase>& cases);

}  // namespace kiln
