#include "ops/layers/attention_bounds.hpp"

#include <algorithm>
#include <span>

#include "ops/layers/embedding.hpp"

namespace kiln {
namespace {

std::vector<AttentionBounds> compute_sequence_bounds(std::span<const i32> tokens, i64 window_size,
                                                     i32 document_separator) {
  std::vector<AttentionBounds> bounds(tokens.size());
  for (i64 start = 0, end = 0; start < std::ssize(tokens); start = end) {
    end = std::find(tokens.begin() + start + 1, tokens.end(), document_separator) - tokens.begin();
    for (i64 position = start; position < end; ++position) {
      bounds[position] = {static_cast<i32>(std::max(start, position - window_size + 1)),
                          static_cast<i32>(std::min(end, position + window_size) - 1)};
    }
  }
  return bounds;
}

}  // namespace

Operands ComputeAttentionBounds::get_operands() {
  return {
      {"tokens", &tokens, Access::read}, {"positions", &positions, Access::read}, {"bounds", &bounds, Access::write}};
}

void ComputeAttentionBounds::run_reference(const BufferTable& memory) const {
  for (i64 row = 0; row < tokens.row_count; ++row) {
    const std::vector<AttentionBounds> sequence_bounds =
        compute_sequence_bounds(std::span(memory.get_pointer<i32>(tokens.slice_rows(row, 1)), tokens.column_count),
                                window_size, document_separator);
    if (positions) {
      memory.get_pointer<AttentionBounds>(bounds)[row] = sequence_bounds[memory.get_pointer<i32>(positions)[row]];
    } else {
      std::copy(sequence_bounds.begin(), sequence_bounds.end(),
                memory.get_pointer<AttentionBounds>(bounds) + row * tokens.column_count);
    }
  }
}

void ComputeAttentionBounds::make_test_indices(const BufferTable& memory) const {
  for (i32& token : std::span(memory.get_pointer<i32>(tokens), tokens.size())) {
    if (document_separator != kNoSeparator && token % (tokens.column_count / 3 + 2) == 0) token = document_separator;
  }
  fill_random_indices(memory, positions, tokens.column_count);
}

void make_test_attention_bounds(const BufferTable& memory, const Tensor& bounds, i64 seq_len) {
  for (i64 first_row = 0; first_row < bounds.row_count; first_row += seq_len) {
    std::vector<i32> tokens(seq_len);
    for (i64 document = 0; document < first_row / seq_len % 3 * 2; ++document)
      tokens[random_bits(first_row, document) % seq_len] = 1;
    const std::vector<AttentionBounds> sequence_bounds = compute_sequence_bounds(tokens, seq_len / 2 + 1, 1);
    std::copy(sequence_bounds.begin(), sequence_bounds.end(), memory.get_pointer<AttentionBounds>(bounds) + first_row);
  }
}

}  // namespace kiln
