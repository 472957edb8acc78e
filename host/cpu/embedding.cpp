#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

void add_row(float* destination, const float* source, i64 element_count) {
  simd_for(element_count, [=](i64 c) { destination[c] += source[c]; });
}

}  // namespace

void run_simd(const Embedding& op, const BufferTable& memory) {
  const i64 hidden_size = op.out.column_count;
  const DropoutMask mask = op.dropout.make_mask(memory, op.seq_len);
  parallel_for(op.out.row_count, [&](i64 row) {
    float* out = memory.get_pointer(op.out) + row * hidden_size;
    std::copy_n(memory.get_pointer(op.token_embedding) + memory.get_pointer<i32>(op.tokens)[row] * hidden_size,
                hidden_size, out);
    const i64 position = op.positions ? memory.get_pointer<i32>(op.positions)[row] : row % op.seq_len;
    if (op.position_embedding)
      add_row(out, memory.get_pointer(op.position_embedding) + position * hidden_size, hidden_size);
    if (op.dropout) apply_dropout(out, hidden_size, mask, row);
  });
}

// Parallelized over columns, because rows with the same token accumulate into the same row of the gradient.
void run_simd(const EmbeddingBackward& op, const BufferTable& memory) {
  constexpr i64 kColumnsPerBlock = 64;
  const i64 hidden_size = op.d_out.column_count;
  const DropoutMask mask = op.dropout.make_mask(memory, op.seq_len);
  if (!op.accumulate_positions)
    std::fill_n(memory.get_pointer(op.d_position_embedding), op.d_position_embedding.size(), 0.0F);
  parallel_for_blocks(hidden_size, kColumnsPerBlock, [&](i64 /*block*/, i64 begin, i64 end) {
    float gradient[kColumnsPerBlock];
    for (i64 row = 0; row < op.d_out.row_count; ++row) {
      const float* d_out = memory.get_pointer(op.d_out) + row * hidden_size + begin;
      if (op.dropout) {
        simd_for(end - begin,
                 [&, key = mask.get_row_seed(row)](i64 c) { gradient[c] = d_out[c] * mask.get_scale(key, begin + c); });
        d_out = gradient;
      }
      add_row(memory.get_pointer(op.d_token_embedding) + memory.get_pointer<i32>(op.tokens)[row] * hidden_size + begin,
              d_out, end - begin);
      if (op.d_position_embedding)
        add_row(memory.get_pointer(op.d_position_embedding) + row % op.seq_len * hidden_size + begin, d_out,
                end - begin);
    }
  });
}

}  // namespace kiln::cpu
