#pragma once

#include "graph/backend.hpp"

namespace kiln {

/// Variant selection and memory layout of a program on a device. It is a pure function of the two, so the memory
/// requirement is known before anything is allocated.
struct Plan {
  struct NodePlan {
    std::string_view variant;
    i64 workspace_offset = 0;  // in bytes, within the scratch region
  };

  std::vector<std::vector<NodePlan>> nodes;  // indexed by graph, then by node
  // Indexed by buffer; one allocation holds the persistent region, then the scratch region.
  std::vector<i64> buffer_offsets;
  i64 persistent_bytes = 0;
  i64 scratch_bytes = 0;  // temporary buffers and workspaces; every graph reuses this region

  [[nodiscard]] i64 get_total_bytes() const { return persistent_bytes + scratch_bytes; }
};

/// Selects the first supported variant for each op and assigns an offset to each buffer.
Plan make_plan(const Program& program, const VariantRegistry& registry);

/// Returns `registry` with the named `variants` moved to the front of each op's list.
VariantRegistry prioritize_variants(VariantRegistry registry, std::vector<std::string> variants);

}  // namespace kiln
