// The arguments of the kernels in kv_cache/. A KV cache has the shape [slot count, 2, NUM_HEADS, MAX_SEQ_LEN,
// HEAD_DIM], with keys before values.
#pragma once

#include "abi/attention_bounds.h"

namespace kiln {

struct WriteKvCacheArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"kv_cache/write_kv_cache.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",   // number of sequences (e.g. 4)
      "SEQ_LEN",      // tokens per sequence (e.g. 1000)
      "NUM_HEADS",    // number of attention heads (e.g. 12)
      "HEAD_DIM",     // elements per head (e.g. 64)
      "MAX_SEQ_LEN",  // KV cache positions per slot (e.g. 1024)
  };
#endif
  const Element* qkv;  // [BATCH_SIZE, SEQ_LEN, 3, NUM_HEADS, HEAD_DIM]
  const i32* slots;    // [BATCH_SIZE]: a sequence with a negative slot is skipped
  Element* cache;
};

struct DecodeAttentionArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"kv_cache/decode_attention_simt.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",   // number of slots (e.g. 4)
      "NUM_HEADS",    // number of attention heads (e.g. 12)
      "HEAD_DIM",     // elements per head (e.g. 64)
      "MAX_SEQ_LEN",  // KV cache positions per slot (e.g. 1024)
  };
#endif
  const Element* qkv;             // [BATCH_SIZE, 3, NUM_HEADS, HEAD_DIM]
  const i32* positions;           // [BATCH_SIZE]
  const AttentionBounds* bounds;  // [BATCH_SIZE], optional
  Element* cache;
  Element* out;   // [BATCH_SIZE, NUM_HEADS, HEAD_DIM]
  float* scores;  // workspace of decode_attention_simt.cu: [BATCH_SIZE, NUM_HEADS, MAX_SEQ_LEN]
  float scale;
};

struct SplitKvAttentionArgs : DecodeAttentionArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"kv_cache/decode_attention_split_kv.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",    // number of slots (e.g. 4)
      "NUM_HEADS",     // number of attention heads (e.g. 12)
      "HEAD_DIM",      // elements per head (e.g. 64)
      "MAX_SEQ_LEN",   // KV cache positions per slot (e.g. 1024)
      "CLUSTER_SIZE",  // blocks per head (e.g. 8)
  };
#endif
};

struct CopyKvCacheArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"kv_cache/copy_kv_cache.cu"};
  static constexpr const char* kConstants[] = {
      "BATCH_SIZE",   // number of slots (e.g. 4)
      "NUM_HEADS",    // number of attention heads (e.g. 12)
      "HEAD_DIM",     // elements per head (e.g. 64)
      "MAX_SEQ_LEN",  // KV cache positions per slot (e.g. 1024)
  };
#endif
  const i32* source_slots;  // [BATCH_SIZE]
  const i32* lengths;       // [BATCH_SIZE]
  Element* cache;
};

}  // namespace kiln
