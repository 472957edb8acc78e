#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "abi/common.h"
#include "math/activations.h"

namespace kiln {

/// A validated model config. The defaults are those of GPT-2, without dropout.
struct ModelConfig {
  i64 vocab_size = 50257;
  i64 max_seq_len = 1024;
  i64 hidden_size = 768;
  i64 num_layers = 12;
  i64 num_heads = 12;
  i64 intermediate_size = 4 * hidden_size;
  Activation activation = Activation::gelu_tanh;
  float norm_epsilon = 1e-5F;
  float init_stddev = 0.02F;
  bool scale_by_head_dim = true;
  bool scale_by_layer = false;
  bool tie_word_embeddings = true;
  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;
  bool zero_init_projections = false;

  // Architecture options that GPT-2 does not have.
  bool rms_norm = false;
  bool embedding_norm = false;
  bool use_bias = true;
  bool qk_norm = false;
  bool gated_mlp = false;
  std::optional<float> rope_theta, attention_multiplier, logit_softcap;
  std::optional<i64> sliding_window, document_separator;

  /// Returns whether all architecture options are at their defaults, as Hugging Face's GPT-2 class requires.
  [[nodiscard]] bool is_gpt2() const;

  bool operator==(const ModelConfig&) const = default;
};

/// Published configs often contain extra keys, which `transformers` ignores. A key that looks like a misspelling of a
/// known key is rejected under both policies.
enum class UnknownKeyPolicy { reject, ignore };

/// Parses and validates a config in the format of Hugging Face's GPT-2 config.json.
ModelConfig parse_model_config(const nlohmann::json& json,
                               UnknownKeyPolicy unknown_key_policy = UnknownKeyPolicy::reject);

nlohmann::json to_config_json(const ModelConfig& config);

std::vector<std::string> get_preset_names();
std::optional<ModelConfig> find_preset(std::string_view name);

}  // namespace kiln
