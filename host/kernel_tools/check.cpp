#include "kernel_tools/check.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "base/os/memory.hpp"
#include "cpu/backend.hpp"
#include "kernel_tools/op_test_case.hpp"

namespace kiln {
namespace {

/// The scalar reference takes many seconds on large ops. For those, a GPU backend is compared with the fastest CPU
/// variant, which is itself checked on small ops.
OpTestCase::ReferenceFunction select_reference(const Op& op, const Backend& backend) {
  const bool is_large = count_flops(op) > 2e9 || count_memory_bytes(op) > i64{1} << 26;
  return is_large && backend.get_name() != cpu::kDeviceName ? cpu::run_default_variant : run_reference;
}

}  // namespace

std::vector<CheckResult> check_cases(Backend& backend, const std::vector<OpCase>& cases) {
  std::vector<OpNode> nodes;
  i64 max_operand_bytes = 0;
  i64 max_workspace_bytes = 0;
  for (const OpCase& op_case : cases) {
    const GuardedLayout layout(op_case.node.op, false);
    nodes.push_back({op_case.node.label, layout.op});
    max_operand_bytes = std::max(max_operand_bytes, layout.total_bytes);
    max_workspace_bytes = std::max(max_workspace_bytes, op_case.workspace_bytes);
  }
  const auto allocation = backend.allocate(max_operand_bytes + max_workspace_bytes + GuardedLayout::kGuardBytes);
  const BufferTable buffer_table{{allocation.get()}, allocation.get() + max_operand_bytes};
  std::vector<std::vector<SelectedVariant>> variant_lists;
  for (size_t i = 0; i < cases.size(); ++i) variant_lists.push_back({{&nodes[i], cases[i].variant}});
  const std::vector<Runnable> runnables = backend.bind_ops(variant_lists, buffer_table);

  const auto result_buffers = allocate_pages(2 * max_operand_bytes);
  cpu::fill_bytes(result_buffers.get(), 0, 2 * max_operand_bytes);
  std::vector<CheckResult> results;
  for (size_t i = 0; i < cases.size(); ++i) {
    const OpCase& op_case = cases[i];
    const OpTestCase test_case(op_case.node.op, select_reference(op_case.node.op, backend));
    const i64 operand_bytes = std::ssize(test_case.get_initial_buffer());
    std::vector<std::byte> guard(GuardedLayout::kGuardBytes);
    const auto run_and_download = [&](std::byte* destination) {
      with_error_context(op_case.get_name(), [&] {
        backend.upload(allocation.get(), test_case.get_initial_buffer());
        backend.fill(buffer_table.workspace, 0xff, op_case.workspace_bytes + GuardedLayout::kGuardBytes);
        runnables[i]();
        backend.download(std::span(destination, operand_bytes), allocation.get())();
        backend.download(guard, buffer_table.workspace + op_case.workspace_bytes)();
      });
      return destination;
    };
    auto [error_ratio, error_message] =
        test_case.compare_outputs(std::span(run_and_download(result_buffers.get()), operand_bytes));
    if (std::count(guard.begin(), guard.end(), std::byte{0xff}) != GuardedLayout::kGuardBytes)
      error_message = "wrote past the end of its workspace";
    if (error_message.empty() &&
        !are_bytes_equal(run_and_download(result_buffers.get() + operand_bytes), result_buffers.get(), operand_bytes))
      error_message = "is not deterministic: a second run was not bitwise identical";
    results.push_back({op_case, error_ratio, error_message});
  }
  return results;
}

}  // namespace kiln
