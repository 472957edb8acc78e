#include "abi/kv_cache.h"

#include <fmt/format.h>

#include <bit>

#include "cuda/lowering/variants.hpp"

namespace kiln::cuda {
namespace {

std::vector<Constant> make_kv_cache_constants(const LayerKvCache& cache, i64 batch_size) {
  return {{"BATCH_SIZE", batch_size},
          {"NUM_HEADS", cache.num_heads},
          {"HEAD_DIM", cache.get_head_dim()},
          {"MAX_SEQ_LEN", cache.max_seq_len}};
}

DecodeAttentionArgs make_decode_attention_args(const DecodeAttention& op, Lowering& builder) {
  return {.qkv = builder.get_pointer(op.qkv),
          .positions = builder.get_pointer(op.positions),
          .bounds = builder.get_pointer(op.bounds),
          .cache = builder.get_pointer(op.cache.entries),
          .out = builder.get_pointer(op.out),
          .scale = op.scale};
}

}  // namespace

void lower_write_kv_cache(const WriteKvCache& op, Lowering& builder) {
  std::vector<Constant> constants = make_kv_cache_constants(op.cache, op.slots.row_count);
  constants.emplace_back("SEQ_LEN", op.get_seq_len());
  builder.add_kernel("kv_cache/write_kv_cache.cu", op.qkv.dtype, constants,
                     WriteKvCacheArgs{.qkv = builder.get_pointer(op.qkv),
                                      .slots = builder.get_pointer(op.slots),
                                      .cache = builder.get_pointer(op.cache.entries)});
}

void lower_simt_decode_attention(const DecodeAttention& op, Lowering& builder) {
  DecodeAttentionArgs args = make_decode_attention_args(op, builder);
  args.scores = builder.allocate_float_workspace(op.qkv.row_count * op.cache.num_heads * op.cache.max_seq_len);
  builder.add_kernel("kv_cache/decode_attention_simt.cu", op.qkv.dtype,
                     make_kv_cache_constants(op.cache, op.qkv.row_count), args);
}

std::string check_split_kv_attention_support(const DecodeAttention& op, const Target& /*target*/) {
  const i64 head_bytes = op.cache.get_head_dim() * get_element_bytes(op.qkv.dtype);
  if (head_bytes % 16 == 0 && head_bytes <= 512) return {};
  return fmt::format("requires head_dim * element size <= 512 bytes and a multiple of 16 bytes; got {} bytes",
                     head_bytes);
}

void lower_split_kv_attention(const DecodeAttention& op, Lowering& builder) {
  // The number of KV splits is limited by the number of idle SMs and by kMinPositionsPerSplit.
  constexpr i64 kMinPositionsPerSplit = 64;
  const i64 max_useful_splits =
      std::min(2 * i64{builder.get_target().sm_count} / (op.qkv.row_count * op.cache.num_heads),
               op.cache.max_seq_len / kMinPositionsPerSplit);
  const i64 split_count = std::clamp<i64>(max_useful_splits, 1, builder.get_target().get_max_cluster_size());
  std::vector<Constant> constants = make_kv_cache_constants(op.cache, op.qkv.row_count);
  constants.emplace_back("CLUSTER_SIZE", static_cast<i64>(std::bit_floor<u64>(split_count)));
  builder.add_kernel("kv_cache/decode_attention_split_kv.cu", op.qkv.dtype, constants,
                     SplitKvAttentionArgs{make_decode_attention_args(op, builder)});
}

void lower_copy_kv_cache(const CopyKvCache& op, Lowering& builder) {
  builder.add_kernel("kv_cache/copy_kv_cache.cu", op.cache.entries.dtype,
                     make_kv_cache_constants(op.cache, op.source_slots.row_count),
                     CopyKvCacheArgs{.source_slots = builder.get_pointer(op.source_slots),
                                     .lengths = builder.get_pointer(op.lengths),
                                     .cache = builder.get_pointer(op.cache.entries)});
}

}  // namespace kiln::cuda
