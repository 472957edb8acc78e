// llm.c's model and debug-state files. Tensors are given Hugging Face names, but weight matrices are [out, in].
#pragma once

#include "formats/safetensors.hpp"

namespace kiln {

/// The model config fields stored in an llm.c header.
struct LlmcConfig {
  i64 max_seq_len = 0;
  i64 vocab_size = 0;
  i64 num_layers = 0;
  i64 num_heads = 0;
  i64 hidden_size = 0;
};

struct LlmcModel {
  LlmcConfig config;
  StoredTensors tensors;  // without the vocabulary padding
};

/// One batch with the reference logits, loss and gradients computed by PyTorch.
struct LlmcDebugState {
  i64 batch_size = 0;
  i64 seq_len = 0;
  std::vector<i32> inputs, targets;
  StoredTensor logits;  // [batch_size * seq_len, vocab_size]
  float loss = 0;
  StoredTensors gradients;
};

/// Parses format versions 1, 3 and 5. The result points into `file`.
LlmcModel parse_llmc_model(std::string_view file);

/// Parses format versions 1 and 2. The file stores only the batch shape, so `config` supplies the model dimensions.
/// The result points into `file`.
LlmcDebugState parse_llmc_debug_state(std::string_view file, const LlmcConfig& config);

/// Writes format version 3 for fp32 and 5 for bf16. `tensors` must use the names that `parse_llmc_model` returns.
void write_llmc_model(const fs::path& path, const LlmcConfig& config, DType dtype,
                      const std::vector<TensorToSave>& tensors);

}  // namespace kiln
