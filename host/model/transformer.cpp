#include "model/transformer.hpp"

#include <cmath>

namespace kiln {
namespace {

float compute_attention_scale(const ModelConfig& config, i64 layer_index) {
  const i64 head_dim = config.hidden_size / config.num_heads;
  const float default_scale = config.scale_by_head_dim ? 1 / std::sqrt(static_cast<float>(head_dim)) : 1;
  const float scale = config.attention_multiplier.value_or(default_scale);
  return config.scale_by_layer ? scale / static_cast<float>(layer_index + 1) : scale;
}

}  // namespace

TransformerOutput build_transformer(GraphBuilder& builder, const ModelConfig& config) {
  const Parameter& token_embedding = builder.declare_token_embedding("wte");
  ResidualStream residual = builder.record_embedding(token_embedding, "wpe");
  if (config.embedding_norm) residual = {builder.record_norm("ln_e", residual)};
  for (i64 i = 0; i < config.num_layers; ++i) {
    const std::string block = "h." + std::to_string(i);
    builder.record_attention_block(block + ".attn", builder.record_norm(block + ".ln_1", residual),
                                   compute_attention_scale(config, i), residual);
    builder.record_mlp(block + ".mlp", builder.record_norm(block + ".ln_2", residual), residual);
  }
  return {builder.record_norm("ln_f", residual), config.tie_word_embeddings
                                                     ? token_embedding
                                                     : builder.declare_token_embedding("lm_head", WeightRole::output)};
}

}  // namespace kiln
