#pragma once

#include "model/training_program.hpp"

namespace kiln {

/// Batch size and maximum sequence length of one prefill graph.
struct PrefillShape {
  i64 batch_size = 0;
  i64 seq_len = 0;
  bool use_decode_linear = false;  // the token count is small enough for DecodeLinear
};

/// No device benefits from DecodeLinear with more rows than this.
constexpr i64 kMaxDecodeLinearRows = 128;

/// Settings for sampling tokens within the decode step.
struct SamplerConfig {
  SamplingSettings settings;
  i64 sampled_vocab_size = 0;  // the model's vocabulary can be larger than the tokenizer's
};

struct DecodeShape {
  i64 slot_count = 0;   // number of sequences decoded concurrently
  i64 max_seq_len = 0;  // KV cache positions per slot
  std::vector<PrefillShape> prefill_shapes;
  DType precision = DType::f32;
  bool use_decode_linear = false;  // slot_count is small enough for DecodeLinear
  bool int8_weights = false;
  std::optional<SamplerConfig> sampler;  // if empty, the decode step ends with the logits
};

/// The transformer with a KV cache. Prefill uses the training ops without the LM head and only writes the KV cache.
/// All logits come from `decode_step`, so a prompt's last token is excluded from prefill and passed to the decode step.
struct DecodeProgram : ModelProgram {
  struct PrefillGraph {
    BatchInputs batch_inputs;  // prefill reads its tokens and slots
    GraphId graph_id;
  };

  KvCache kv_cache;
  Tensor input_buffer;       // tokens, positions and the sampler's integer inputs, contiguous for a single upload
  Tensor logits;             // fp32 [slot_count, padded vocab_size]
  Tensor kv_copy_arguments;  // [2 * slot_count]: the source slots of CopyKvCache, followed by its lengths
  std::optional<SampleToken> sample_op;
  GraphId decode_step;
  GraphId copy_kv_cache;  // recorded only if slot_count > 1
  std::vector<PrefillGraph> prefill_graphs;

  DecodeProgram(const ModelConfig& config, const DecodeShape& shape, u64 seed);
};

}  // namespace kiln
