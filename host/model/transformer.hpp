#pragma once

#include "model/graph_builder.hpp"

namespace kiln {

struct TransformerOutput {
  Tensor hidden_states;  // [token_count, hidden_size], after the final norm
  const Parameter& lm_head;
};

/// Records the forward pass up to the final norm. Training, evaluation and generation all use this model definition.
TransformerOutput build_transformer(GraphBuilder& builder, const ModelConfig& config);

}  // namespace kiln
