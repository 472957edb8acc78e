#pragma once

#include <array>
#include <deque>
#include <map>

#include "graph/program.hpp"

namespace kiln {

/// A parameter's name, shape and initialization, as declared by the layer that uses it.
struct ParameterSpec {
  std::string name;   // the Hugging Face name, without the "transformer." prefix
  i64 row_count = 0;  // 0 for a vector
  i64 column_count = 0;
  float mean = 0;
  float stddev = 0;
  i64 padding_row_count = 0;      // zero rows appended for GEMMs; omitted from files
  bool saved_transposed = false;  // kiln stores linear weights as [out, in]; Hugging Face saves [in, out]
  i64 fused_matrix_count = 1;     // number of matrices concatenated along the rows, such as 3 for QKV
};

struct Parameter : ParameterSpec {
  Tensor master;          // fp32, including the padding rows
  Tensor compute_weight;  // read by GEMMs: a lower-precision copy, or `master` itself in fp32
  Tensor gradient;        // fp32; absent unless training
  size_t group_index = 0;

  [[nodiscard]] bool is_matrix() const { return row_count > 0; }

  /// True for the weight of a linear layer; false for embeddings, the LM head and vectors.
  [[nodiscard]] bool is_linear_weight() const { return saved_transposed; }

  /// Returns the index of the parameter's first element in each buffer of its group.
  [[nodiscard]] i64 get_element_offset() const { return master.offset / get_element_bytes(master.dtype); }

  /// Returns `tensor`, such as `master` or `gradient`, without the padding rows.
  [[nodiscard]] Tensor view_unpadded(const Tensor& tensor) const {
    return tensor.slice_rows(0, tensor.row_count - padding_row_count);
  }
};

/// All parameters of a model, used for initialization, serialization, weight decay and parameter counts.
/// Matrices are contiguous in one group of flat buffers and vectors in another, so the optimizer needs only two ops.
class ParameterRegistry {
 public:
  static constexpr size_t kGroupCount = 2;
  static constexpr size_t kVectorGroupIndex = 1;

  struct Group {
    std::string name;
    Tensor master, compute_weight, gradient;  // empty tensors that identify the group's buffers
    bool use_weight_decay = false;
  };

  ParameterRegistry(Program& program, DType precision, bool trainable);

  /// Declares a parameter, or returns the existing one if an earlier graph declared the same name.
  const Parameter& declare_parameter(Program& program, const ParameterSpec& spec);

  [[nodiscard]] const std::deque<Parameter>& get_all() const { return parameters_; }
  [[nodiscard]] const std::array<Group, kGroupCount>& get_groups() const { return groups_; }
  [[nodiscard]] DType get_precision() const { return precision_; }
  [[nodiscard]] i64 count_elements() const;

  /// Records random initialization of the master weights.
  void record_init_weights(Program& program, u64 seed) const;

  /// Records the cast from the master weights to the compute weights, needed after initializing or loading them.
  void record_cast_weights(Program& program) const;

 private:
  DType precision_;
  std::array<Group, kGroupCount> groups_;
  std::deque<Parameter> parameters_;
  std::map<std::string, size_t> indices_by_name_;
};

}  // namespace kiln
