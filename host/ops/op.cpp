#include "ops/op.hpp"

#include <fmt/format.h>

namespace kiln {

std::string_view get_name(const Op& op) {
  return std::visit([](const auto& typed_op) { return typed_op.name; }, op);
}

Operands get_operands(Op& op) {
  Operands operands = std::visit([](auto& typed_op) { return typed_op.get_operands(); }, op);
  std::erase_if(operands, [](const Operand& operand) { return operand.tensor->buffer_index < 0; });
  return operands;
}

double count_flops(const Op& op) {
  return std::visit(
      [](const auto& typed_op) {
        if constexpr (requires { typed_op.count_flops(); }) return typed_op.count_flops();
        return 0.0;
      },
      op);
}

i64 count_memory_bytes(Op op) {
  i64 bytes = 0;
  for (const Operand& operand : get_operands(op)) {
    bytes += operand.tensor->get_size_bytes() * (operand.access == Access::update ? 2 : 1);
  }
  return bytes;
}

std::string format_operands(Op op) {
  constexpr std::string_view kAccessPrefixes[] = {"", ">", "+>"};
  std::string text;
  for (const auto& [name, tensor, access] : get_operands(op)) {
    text += fmt::format("{}{}{}", text.empty() ? "" : " ", kAccessPrefixes[static_cast<int>(access)], name);
    if (tensor->dtype == DType::bytes) continue;
    text += fmt::format(":{}[{}x{}]", get_name(tensor->dtype), tensor->row_count, tensor->column_count);
  }
  return text;
}

void run_reference(const Op& op, const BufferTable& memory) {
  std::visit([&](const auto& typed_op) { typed_op.run_reference(memory); }, op);
}

void make_test_inputs(const Op& op, const BufferTable& memory) {
  std::visit(
      [&](const auto& typed_op) {
        if constexpr (requires { typed_op.make_test_inputs(memory); }) typed_op.make_test_inputs(memory);
      },
      op);
}

void make_test_indices(const Op& op, const BufferTable& memory) {
  std::visit(
      [&](const auto& typed_op) {
        if constexpr (requires { typed_op.make_test_indices(memory); }) typed_op.make_test_indices(memory);
      },
      op);
}

std::optional<Op> find_input_producer(const Op& op) {
  if (const auto* backward = std::get_if<AttentionBackward>(&op)) return backward->forward;
  if (const auto* backward = std::get_if<WithFp8<AttentionBackward>>(&op)) return backward->inner.forward;
  return std::nullopt;
}

}  // namespace kiln
