#include "ops/layers/embedding.hpp"

#include <algorithm>
#include <numeric>

namespace kiln {
namespace {

/// Maps random values to valid token ids. As in real text, one token is much more frequent than the others.
std::span<i32> make_test_tokens(const BufferTable& memory, const Tensor& tensor, i64 vocab_size) {
  const std::span tokens(memory.get_pointer<i32>(tensor), tensor.size());
  for (i32& token : tokens) token = static_cast<i32>(token % 8 == 0 ? vocab_size - 1 : token / 8 % vocab_size);
  return tokens;
}

}  // namespace

Operands Embedding::get_operands() {
  return {{"tokens", &tokens, Access::read},
          {"positions", &positions, Access::read},
          {"token_embedding", &token_embedding, Access::read},
          {"position_embedding", &position_embedding, Access::read},
          {"state", &dropout.state, Access::read},
          {"out", &out, Access::write}};
}

void Embedding::run_reference(const BufferTable& memory) const {
  const i64 hidden_size = out.column_count;
  const DropoutMask mask = dropout.make_mask(memory, seq_len);
  for (i64 row = 0; row < out.row_count; ++row) {
    const float* token_row = memory.get_pointer(token_embedding) + memory.get_pointer<i32>(tokens)[row] * hidden_size;
    const i64 position_index = positions ? memory.get_pointer<i32>(positions)[row] : row % seq_len;
    float* out_row = memory.get_pointer(out) + row * hidden_size;
    for (i64 c = 0; c < hidden_size; ++c) {
      const float position_value =
          position_embedding ? memory.get_pointer(position_embedding)[position_index * hidden_size + c] : 0;
      out_row[c] = (token_row[c] + position_value) * mask.get_scale(mask.get_row_seed(row), c);
    }
  }
}

void Embedding::make_test_indices(const BufferTable& memory) const {
  make_test_tokens(memory, tokens, token_embedding.row_count);
  fill_random_indices(memory, positions, seq_len);
}

Operands EmbeddingBackward::get_operands() {
  return {{"tokens", &tokens, Access::read},
          {"sorted_token_indices", &sorted_token_indices, Access::read},
          {"d_out", &d_out, Access::read},
          {"state", &dropout.state, Access::read},
          {"d_token_embedding", &d_token_embedding, Access::update},
          {"d_position_embedding", &d_position_embedding, get_output_access(accumulate_positions)}};
}

void EmbeddingBackward::run_reference(const BufferTable& memory) const {
  const i64 hidden_size = d_out.column_count;
  const DropoutMask mask = dropout.make_mask(memory, seq_len);
  if (!accumulate_positions) std::fill_n(memory.get_pointer(d_position_embedding), d_position_embedding.size(), 0.0F);
  for (i64 row = 0; row < d_out.row_count; ++row) {
    float* d_token = memory.get_pointer(d_token_embedding) + memory.get_pointer<i32>(tokens)[row] * hidden_size;
    const float* d_out_row = memory.get_pointer(d_out) + row * hidden_size;
    for (i64 c = 0; c < hidden_size; ++c) {
      const float gradient = d_out_row[c] * mask.get_scale(mask.get_row_seed(row), c);
      d_token[c] += gradient;
      if (d_position_embedding) memory.get_pointer(d_position_embedding)[row % seq_len * hidden_size + c] += gradient;
    }
  }
}

void EmbeddingBackward::make_test_indices(const BufferTable& memory) const {
  const std::span valid_tokens = make_test_tokens(memory, tokens, d_token_embedding.row_count);
  argsort_tokens(valid_tokens, {memory.get_pointer<i32>(sorted_token_indices), valid_tokens.size()});
}

void fill_random_indices(const BufferTable& memory, const Tensor& tensor, i64 upper_bound) {
  for (i64 i = 0; i < tensor.size(); ++i) {
    const i64 value = i < 2 ? (upper_bound - 1) * (1 - i) : static_cast<i64>(random_bits(0, i) % upper_bound);
    memory.get_pointer<i32>(tensor)[i] = static_cast<i32>(value);
  }
}

void argsort_tokens(std::span<const i32> tokens, std::span<i32> sorted_token_indices) {
  std::vector<i32> token_offsets(*std::max_element(tokens.begin(), tokens.end()) + 1);
  for (const i32 token : tokens) ++token_offsets[token];
  std::exclusive_scan(token_offsets.begin(), token_offsets.end(), token_offsets.begin(), 0);
  for (size_t row = 0; row < tokens.size(); ++row)
    sorted_token_indices[token_offsets[tokens[row]]++] = static_cast<i32>(row);
}

}  // namespace kiln
