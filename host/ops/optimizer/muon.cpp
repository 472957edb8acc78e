#include "ops/optimizer/muon.hpp"

#include <span>

#include "math/muon.h"
#include "ops/optimizer/weights.hpp"

namespace kiln {

Operands MuonDirection::get_operands() {
  return {{"gradients", &gradients, Access::read},
          {"momentum", &momentum, Access::update},
          {"grad_norm_squared", &grad_norm_squared, Access::read},
          {"state", &state, Access::read},
          {"direction", &direction, Access::write}};
}

void MuonDirection::run_reference(const BufferTable& memory) const {
  const MuonRule rule(*memory.get_pointer<StepState>(state), *memory.get_pointer(grad_norm_squared));
  for (i64 matrix_index = 0; matrix_index < gradients.row_count; ++matrix_index) {
    const auto get_matrix = [&](const Tensor& tensor) {
      return std::span(memory.get_pointer(tensor.slice_rows(matrix_index, 1)), tensor.column_count);
    };
    const std::span matrix_gradients = get_matrix(gradients);
    const std::span matrix_momentum = get_matrix(momentum);
    const std::span matrix_direction = get_matrix(direction);
    double square_sum = 0;
    for (size_t i = 0; i < matrix_direction.size(); ++i) {
      matrix_direction[i] = rule.compute_direction(matrix_momentum[i], matrix_gradients[i]);
      square_sum += matrix_direction[i] * matrix_direction[i];
    }
    const float inverse_norm = MuonRule::compute_inverse_norm(static_cast<float>(square_sum));
    for (float& value : matrix_direction) value *= inverse_norm;
  }
}

Operands MuonStep::get_operands() {
  return {{"direction", &direction, Access::read},
          {"weights", &weights, Access::update},
          {"grad_norm_squared", &grad_norm_squared, Access::read},
          {"state", &state, Access::read},
          {"compute_weights", &compute_weights, Access::write}};
}

void MuonStep::run_reference(const BufferTable& memory) const {
  const MuonRule rule(*memory.get_pointer<StepState>(state), *memory.get_pointer(grad_norm_squared));
  const float* direction_element = memory.get_pointer(direction);
  for (float& weight : std::span(memory.get_pointer(weights), weights.size()))
    weight = rule.compute_updated_weight(weight, lr_scale * *direction_element++);
  if (compute_weights) Cast{weights, compute_weights}.run_reference(memory);
}

}  // namespace kiln
