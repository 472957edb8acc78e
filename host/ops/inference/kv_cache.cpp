#include "ops/inference/kv_cache.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/layers/embedding.hpp"
#include "ops/reduce.hpp"

namespace kiln {

void LayerKvCache::write_key_value(const BufferTable& memory, i64 slot, i64 head, i64 position,
                                   const float* qkv) const {
  const i64 head_dim = get_head_dim();
  std::copy_n(qkv + (num_heads + head) * head_dim, head_dim, get_keys(memory, slot, head) + position * head_dim);
  std::copy_n(qkv + (2 * num_heads + head) * head_dim, head_dim, get_values(memory, slot, head) + position * head_dim);
}

Operands WriteKvCache::get_operands() {
  return {{"qkv", &qkv, Access::read}, {"slots", &slots, Access::read}, {"cache", &cache.entries, Access::update}};
}

void WriteKvCache::run_reference(const BufferTable& memory) const {
  for (i64 row = 0; row < qkv.row_count; ++row) {
    const i32 slot = memory.get_pointer<i32>(slots)[row / get_seq_len()];
    for (i64 head = 0; slot != kNoSlot && head < cache.num_heads; ++head) {
      cache.write_key_value(memory, slot, head, row % get_seq_len(), memory.get_pointer(qkv) + row * qkv.column_count);
    }
  }
}

void WriteKvCache::make_test_indices(const BufferTable& memory) const {
  for (i64 row = 0; row < slots.row_count; ++row) {
    memory.get_pointer<i32>(slots)[row] = row % 16 == 2 ? kNoSlot : static_cast<i32>(cache.get_slot_count() - 1 - row);
  }
}

Operands DecodeAttention::get_operands() {
  return {{"qkv", &qkv, Access::read},
          {"positions", &positions, Access::read},
          {"bounds", &bounds, Access::read},
          {"cache", &cache.entries, Access::update},
          {"out", &out, Access::write}};
}

void DecodeAttention::run_reference(const BufferTable& memory) const {
  const i64 head_dim = cache.get_head_dim();
  for (i64 slot = 0; slot < qkv.row_count; ++slot) {
    const i64 position = memory.get_pointer<i32>(positions)[slot];
    const float* qkv_row = memory.get_pointer(qkv) + slot * qkv.column_count;
    for (i64 head = 0; head < cache.num_heads; ++head) {
      cache.write_key_value(memory, slot, head, position, qkv_row);
      const float* query = qkv_row + head * head_dim;
      std::vector<double> scores(position + 1, -INFINITY);
      for (i64 key = get_first_attended_key(memory, bounds, slot); key <= position; ++key) {
        scores[key] = scale * std::inner_product(query, query + head_dim,
                                                 cache.get_keys(memory, slot, head) + key * head_dim, 0.0);
      }
      const double row_max = *std::max_element(scores.begin(), scores.end());
      double sum = 0;
      for (const double score : scores) sum += std::exp(score - row_max);

      std::vector<double> out_row(head_dim);
      for (i64 key = 0; key <= position; ++key) {
        const double probability = std::exp(scores[key] - row_max) / sum;
        for (i64 c = 0; c < head_dim; ++c)
          out_row[c] += probability * cache.get_values(memory, slot, head)[key * head_dim + c];
      }
      store_sums(out_row, memory.get_pointer(out) + slot * out.column_count + head * head_dim, false);
    }
  }
}

void DecodeAttention::make_test_indices(const BufferTable& memory) const {
  fill_random_indices(memory, positions, cache.max_seq_len);
  for (i64 slot = 0; slot < bounds.row_count; ++slot)
    memory.get_pointer<AttentionBounds>(bounds)[slot] = {memory.get_pointer<i32>(positions)[slot] / 3, 0};
}

Operands CopyKvCache::get_operands() {
  return {{"source_slots", &source_slots, Access::read},
          {"lengths", &lengths, Access::read},
          {"cache", &cache.entries, Access::update}};
}

void CopyKvCache::run_reference(const BufferTable& memory) const {
  for (i64 slot = 0; slot < source_slots.row_count; ++slot) {
    const i32 source = memory.get_pointer<i32>(source_slots)[slot];
    const i64 element_count = memory.get_pointer<i32>(lengths)[slot] * cache.get_head_dim();
    for (i64 head = 0; source != slot && head < cache.num_heads; ++head) {
      std::copy_n(cache.get_keys(memory, source, head), element_count, cache.get_keys(memory, slot, head));
      std::copy_n(cache.get_values(memory, source, head), element_count, cache.get_values(memory, slot, head));
    }
  }
}

void CopyKvCache::make_test_indices(const BufferTable& memory) const {
  for (i64 slot = 0; slot < source_slots.row_count; ++slot) {
    memory.get_pointer<i32>(source_slots)[slot] =
        static_cast<i32>(std::min(slot / 3 * 3 + 2, source_slots.row_count - 1));
  }
  fill_random_indices(memory, lengths, cache.max_seq_len + 1);
}

}  // namespace kiln
