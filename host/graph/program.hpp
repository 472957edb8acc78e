#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "ops/op.hpp"

namespace kiln {

/// Alignment in bytes of every buffer and of every tensor appended to a buffer.
constexpr i64 kAlignment = 256;

enum class Lifetime {
  persistent,  // zero-initialized; retains its contents between graphs
  temporary,   // live from its first use to its last use within one graph
};

struct Buffer {
  std::string name;
  Lifetime lifetime;
  i64 bytes;
};

/// Ops in the `communication` phase transfer data between ranks and may overlap with subsequent ops.
enum class Phase { forward, backward, update, communication };

constexpr const char* get_name(Phase phase) {
  constexpr const char* kNames[] = {"forward", "backward", "update", "exchange"};
  return kNames[static_cast<int>(phase)];
}

struct OpNode {
  std::string label;  // for example h.3.mlp.c_fc
  Op op;
  Phase phase = Phase::forward;
};

/// A sequence of ops that is executed as a unit.
struct OpGraph {
  std::string name;
  std::vector<OpNode> nodes;
};

/// Identifies a graph of a Program. The default value is invalid, and stands for a graph that was not recorded.
class GraphId {
 public:
  GraphId() = default;
  explicit GraphId(size_t index) : index_(index) {}

  /// Returns the index in Program::graphs. Throws if the id is invalid.
  [[nodiscard]] size_t get_index() const {
    if (!index_) throw_runtime_error("internal error: use of a graph that was not recorded");
    return *index_;
  }

 private:
  std::optional<size_t> index_;
};

/// Device-independent description of all buffers and op graphs of a job. All graphs can access the persistent buffers.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<OpGraph> graphs;
  Phase phase = Phase::forward;  // phase that record_op assigns to new nodes

  /// Creates a tensor in a new buffer.
  Tensor create_tensor(std::string name, Lifetime lifetime, DType dtype, i64 row_count, i64 column_count) {
    const Tensor tensor{static_cast<int>(buffers.size()), 0, dtype, row_count, column_count};
    buffers.push_back({std::move(name), lifetime, tensor.get_size_bytes()});
    return tensor;
  }

  /// Creates a tensor at the end of the buffer of `base`, and grows that buffer.
  Tensor append_tensor(const Tensor& base, DType dtype, i64 row_count, i64 column_count) {
    i64& bytes = buffers[base.buffer_index].bytes;
    const Tensor tensor{base.buffer_index, round_up(bytes, kAlignment), dtype, row_count, column_count};
    bytes = round_up(tensor.offset + tensor.get_size_bytes(), kAlignment);
    return tensor;
  }

  /// Returns the entire buffer that contains `tensor` as a single row with the dtype of `tensor`.
  [[nodiscard]] Tensor view_buffer(const Tensor& tensor) const {
    if (!tensor) return {};
    return {tensor.buffer_index, 0, tensor.dtype, 1,
            buffers[tensor.buffer_index].bytes / get_element_bytes(tensor.dtype)};
  }

  /// Starts a new graph and returns its id. record_op appends to the most recent graph.
  GraphId begin_graph(std::string name) {
    graphs.push_back({std::move(name), {}});
    phase = Phase::forward;
    return GraphId(graphs.size() - 1);
  }

  OpGraph& get_graph(GraphId graph_id) { return graphs[graph_id.get_index()]; }
  [[nodiscard]] const OpGraph& get_graph(GraphId graph_id) const { return graphs[graph_id.get_index()]; }

  void record_op(std::string label, const Op& op) { graphs.back().nodes.push_back({std::move(label), op, phase}); }
};

}  // namespace kiln
