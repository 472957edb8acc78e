#pragma once

#include "graph/parameters.hpp"

namespace kiln {

struct MuonMatrix {
  const Parameter* parameter;
  Tensor momentum;
};

/// Records the Muon update. Matrices of the same shape are batched in the Newton-Schulz GEMMs.
void record_muon_update(Program& program, const std::vector<MuonMatrix>& matrices, const Tensor& state,
                        const Tensor& grad_norm_squared);

}  // namespace kiln
