#include "graph/parameters.hpp"

namespace kiln {

ParameterRegistry::ParameterRegistry(Program& program, DType precision, bool trainable)
    : precision_(precision), groups_{{{.name = "matrices", .use_weight_decay = true}, {.name = "vectors"}}} {
  for (Group& group : groups_) {
    const auto create_buffer = [&](const char* suffix, DType dtype) {
      return program.create_tensor(group.name + suffix, Lifetime::persistent, dtype, 0, 0);
    };
    group.master = create_buffer(".weights", DType::f32);
    if (precision != DType::f32) group.compute_weight = create_buffer(".rounded", precision);
    if (trainable) group.gradient = create_buffer(".gradients", DType::f32);
  }
}

const Parameter& ParameterRegistry::declare_parameter(Program& program, const ParameterSpec& spec) {
  const auto [it, is_new] = indices_by_name_.emplace(spec.name, parameters_.size());
  if (!is_new) return parameters_[it->second];

  Parameter parameter{spec};
  parameter.group_index = parameter.is_matrix() ? 0 : kVectorGroupIndex;
  const Group& group = groups_[parameter.group_index];
  const i64 row_count = std::max<i64>(spec.row_count, 1) + spec.padding_row_count;
  const auto allocate_in = [&](const Tensor& base) {
    // Appending the same element count to each buffer gives a parameter the same element offset in all of them.
    Tensor tensor = program.append_tensor(base, base.dtype, 1, round_up(row_count * spec.column_count, kAlignment));
    tensor.row_count = row_count;
    tensor.column_count = spec.column_count;
    return tensor;
  };
  parameter.master = allocate_in(group.master);
  parameter.compute_weight = group.compute_weight ? allocate_in(group.compute_weight) : parameter.master;
  if (group.gradient) parameter.gradient = allocate_in(group.gradient);
  return parameters_.emplace_back(std::move(parameter));
}

i64 ParameterRegistry::count_elements() const {
  i64 element_count = 0;
  for (const Parameter& parameter : parameters_) element_count += parameter.view_unpadded(parameter.master).size();
  return element_count;
}

void ParameterRegistry::record_init_weights(Program& program, u64 seed) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Parameter& parameter = parameters_[i];
    program.record_op(parameter.name, InitNormal{.values = parameter.view_unpadded(parameter.master),
                                                 .rng_key = random_bits(derive_rng_key(seed, RandomStream::weights), i),
                                                 .mean = parameter.mean,
                                                 .stddev = parameter.stddev});
  }
}

void ParameterRegistry::record_cast_weights(Program& program) const {
  for (const Group& group : groups_) {
    if (group.compute_weight)
      program.record_op(group.name, Cast{program.view_buffer(group.master), program.view_buffer(group.compute_weight)});
  }
}

}  // namespace kiln
