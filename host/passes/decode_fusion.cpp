#include "passes/decode_fusion.hpp"

#include <algorithm>
#include <utility>

namespace kiln {
namespace {

std::optional<DecodeLinear> to_decode_linear(const Op& op) {
  const auto* gemm_bias_act = std::get_if<GemmBiasAct>(&op);
  const Gemm* gemm = gemm_bias_act != nullptr ? &gemm_bias_act->gemm : std::get_if<Gemm>(&op);
  if (gemm == nullptr || gemm->a_transposed || !gemm->b_transposed || gemm->accumulate) return std::nullopt;
  if (gemm_bias_act != nullptr && (gemm_bias_act->derivative || gemm->residual)) return std::nullopt;
  return DecodeLinear{.x = gemm->a,
                      .weights = gemm->b,
                      .bias = gemm->bias,
                      .residual = gemm->residual,
                      .out = gemm->out,
                      .activation = gemm_bias_act != nullptr ? gemm_bias_act->activation : Activation::linear};
}

class DecodeLinearFuser {
 public:
  DecodeLinearFuser(Program& program, std::span<const QuantizedMatrix> quantized_matrices)
      : program_(program), quantized_matrices_(quantized_matrices) {}

  std::vector<OpNode> fuse_nodes(std::vector<OpNode> nodes) {
    for (OpNode& node : nodes) {
      for (const Operand& operand : get_operands(node.op)) {
        if (operand.access != Access::write) ++reader_counts_[operand.tensor->buffer_index];
      }
    }
    for (OpNode& node : nodes) {
      if (std::optional<DecodeLinear> linear = to_decode_linear(node.op)) {
        use_quantized_weights(*linear, node.label);
        // A fused norm rounds its output to the dtype of x, which is too coarse for the LM head's fp32 logits.
        if (linear->out.dtype == linear->x.dtype) fuse_preceding_norm(*linear);
        node.op = *linear;
      }
      fused_nodes_.push_back(std::move(node));
    }
    return std::move(fused_nodes_);
  }

 private:
  /// Fuses the previous op into `linear` if it is a norm whose output has no other reader.
  void fuse_preceding_norm(DecodeLinear& linear) {
    const Norm* norm = fused_nodes_.empty() ? nullptr : std::get_if<Norm>(&fused_nodes_.back().op);
    if (norm == nullptr || norm->branch || norm->out.buffer_index != linear.x.buffer_index ||
        reader_counts_[linear.x.buffer_index] > 1)
      return;
    linear.x = norm->x;
    linear.norm_weight = norm->weight;
    linear.norm_bias = norm->bias;
    linear.epsilon = norm->epsilon;
    linear.subtract_mean = norm->subtract_mean;
    fused_nodes_.pop_back();
  }

  void use_quantized_weights(DecodeLinear& linear, const std::string& label) {
    const auto matrix =
        std::find_if(quantized_matrices_.begin(), quantized_matrices_.end(), [&](const QuantizedMatrix& candidate) {
          return candidate.compute_weight.buffer_index == linear.weights.buffer_index &&
                 candidate.compute_weight.offset == linear.weights.offset;
        });
    if (matrix == quantized_matrices_.end()) return;
    linear.weights = matrix->int8_weight;
    linear.scales = matrix->scales;
    if (!matrix->column_stats) return;
    const Tensor x = linear.x;
    linear.x = program_.create_tensor(label + ".scaled", Lifetime::temporary, x.dtype, x.row_count, x.column_count);
    linear.row_offsets =
        program_.create_tensor(label + ".row_offsets", Lifetime::temporary, DType::f32, x.row_count, 1);
    fused_nodes_.push_back(
        {label, ScaleInputs{
                    .x = x, .column_stats = matrix->column_stats, .out = linear.x, .row_offsets = linear.row_offsets}});
  }

  Program& program_;
  std::span<const QuantizedMatrix> quantized_matrices_;
  std::map<int, int> reader_counts_;  // keyed by buffer
  std::vector<OpNode> fused_nodes_;
};

}  // namespace

void fuse_decode_linears(Program& program, GraphId graph_id, std::span<const QuantizedMatrix> quantized_matrices) {
  std::vector<OpNode>& nodes = program.get_graph(graph_id).nodes;
  nodes = DecodeLinearFuser(program, quantized_matrices).fuse_nodes(nodes);
}

}  // namespace kiln
