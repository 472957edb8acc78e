#pragma once

#include "cuda/lowering/lowering.hpp"
#include "graph/backend.hpp"

namespace kiln::cuda {

VariantRegistry make_variant_registry(const Target& target);

/// Returns the distinct variant names of all ops, sorted.
std::vector<std::string> get_variant_names();

/// Lowers `op` with the named variant. If `memory` is null, the addresses in the calls are null.
Lowering lower_op(const Op& op, std::string_view variant, const Target& target, const BufferTable* memory = nullptr);

/// Returns the distinct kernels that the ops in `op_lists` launch.
std::vector<KernelSpec> collect_kernel_specs(const std::vector<std::vector<SelectedVariant>>& op_lists,
                                             const Target& target);

}  // namespace kiln::cuda
