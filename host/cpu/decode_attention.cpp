#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {

void run_simd(const DecodeAttention& op, const BufferTable& memory) {
  const LayerKvCache& cache = op.cache;
  const i64 head_dim = cache.get_head_dim();
  // The head is the outer index, so that the static schedule gives each thread both long and short sequences.
  parallel_for(cache.num_heads * op.qkv.row_count, [&](i64 index) {
    const i64 head = index / op.qkv.row_count;
    const i64 slot = index % op.qkv.row_count;
    const i64 key_begin = get_first_attended_key(memory, op.bounds, slot);
    const i64 key_count = memory.get_pointer<i32>(op.positions)[slot] + 1 - key_begin;
    const float* qkv = memory.get_pointer(op.qkv) + slot * op.qkv.column_count;
    cache.write_key_value(memory, slot, head, key_begin + key_count - 1, qkv);

    std::vector<float> buffer(key_count);
    float* scores = buffer.data();
    const float* query = qkv + head * head_dim;
    const float* key = cache.get_keys(memory, slot, head) + key_begin * head_dim;
    for (i64 i = 0; i < key_count; ++i, key += head_dim) {
      scores[i] = op.scale * simd_sum(head_dim, [=](i64 c) { return query[c] * key[c]; });
    }
    simd_for(key_count,
             [=, max_score = simd_max(scores, key_count)](i64 i) { scores[i] = exp_clamped(scores[i] - max_score); });
    const float inv_sum = 1 / simd_sum(key_count, [=](i64 i) { return scores[i]; });

    float* out = memory.get_pointer(op.out) + slot * op.out.column_count + head * head_dim;
    std::fill_n(out, head_dim, 0.0F);
    const float* value = cache.get_values(memory, slot, head) + key_begin * head_dim;
    for (i64 i = 0; i < key_count; ++i, value += head_dim) {
      simd_for(head_dim, [=, probability = scores[i] * inv_sum](i64 c) { out[c] += probability * value[c]; });
    }
  });
}

}  // namespace kiln::cpu
