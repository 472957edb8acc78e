// KV cache ops. Caching each layer's keys and values lets a decode step process one position per sequence.
#pragma once

#include "ops/layers/attention_bounds.hpp"

namespace kiln {

/// One layer's KV cache, laid out as [slot_count, 2, num_heads, max_seq_len, head_dim] with keys before values.
/// Each sequence being generated occupies one slot.
struct LayerKvCache {
  Tensor entries;  // [slot_count * 2 * num_heads * max_seq_len, head_dim]
  i64 num_heads = 0;
  i64 max_seq_len = 0;

  [[nodiscard]] i64 get_head_dim() const { return entries.column_count; }
  [[nodiscard]] i64 get_slot_count() const { return entries.row_count / (2 * num_heads * max_seq_len); }

  [[nodiscard]] float* get_keys(const BufferTable& memory, i64 slot, i64 head) const {
    return memory.get_pointer(entries) + (2 * slot * num_heads + head) * max_seq_len * get_head_dim();
  }
  [[nodiscard]] float* get_values(const BufferTable& memory, i64 slot, i64 head) const {
    return get_keys(memory, slot, num_heads + head);
  }

  /// Copies the key and value of `head` from `qkv`, one packed QKV row, to `position` of `slot`.
  void write_key_value(const BufferTable& memory, i64 slot, i64 head, i64 position, const float* qkv) const;
  bool operator==(const LayerKvCache&) const = default;
};

/// The slot index of a sequence that only pads a batch.
constexpr i32 kNoSlot = -1;

/// Prefill: writes the keys and values of positions [0, seq_len) of each sequence to its slot.
struct WriteKvCache {
  static constexpr std::string_view name = "write_kv_cache";
  Tensor qkv;    // [batch_size * seq_len, 3 * num_heads * head_dim]
  Tensor slots;  // [batch_size]: distinct slot indices, or kNoSlot
  LayerKvCache cache;

  [[nodiscard]] i64 get_seq_len() const { return qkv.row_count / slots.row_count; }
  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const WriteKvCache&) const = default;
};

/// Decode step: for each slot, writes the new key and value to the cache at positions[slot], then computes attention
/// for the new query over the cached positions up to and including that one.
struct DecodeAttention {
  static constexpr std::string_view name = "decode_attention";
  Tensor qkv;        // [slot_count, 3 * num_heads * head_dim]
  Tensor positions;  // [slot_count]
  Tensor bounds;     // optional: one AttentionBounds per slot
  LayerKvCache cache;
  Tensor out;  // [slot_count, num_heads * head_dim]
  float scale = 0;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const DecodeAttention&) const = default;
};

/// Copies the first lengths[slot] positions of slot source_slots[slot] to each slot.
/// Every slot s that is used as a source must have source_slots[s] == s.
struct CopyKvCache {
  static constexpr std::string_view name = "copy_kv_cache";
  Tensor source_slots, lengths;  // [slot_count]
  LayerKvCache cache;

  Operands get_operands();
  void run_reference(const BufferTable& memory) const;
  void make_test_indices(const BufferTable& memory) const;
  bool operator==(const CopyKvCache&) const = default;
};

}  // namespace kiln
