#include "kernel_tools/op_cases.hpp"

#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

template <class TypedOp>
i64 count_distinct_ops(const std::vector<Workload>& workloads) {
  return std::ranges::count_if(collect_distinct_nodes(workloads, {DType::f32}, false),
                               [](const OpNode& node) { return std::holds_alternative<TypedOp>(node.op); });
}

}  // namespace

TEST_CASE("ops with equal shapes are distinct if their attributes differ but not if only their layer does") {
  Workload workload{
      parse_model_config(
          {{"vocab_size", 32}, {"n_positions", 8}, {"n_embd", 16}, {"n_head", 2}, {"n_layer", 2}, {"attn_pdrop", 0.1}}),
      2, 8};
  const i64 activation_count = count_distinct_ops<GemmBiasAct>({workload});
  const i64 attention_count = count_distinct_ops<AttentionBackward>({workload});
  Workload relu_workload = workload;
  relu_workload.model_config.activation = Activation::relu;
  CHECK(count_distinct_ops<GemmBiasAct>({workload, relu_workload}) == 2 * activation_count);
  workload.model_config.num_layers = 5;
  CHECK(count_distinct_ops<AttentionBackward>({workload}) == attention_count);
}

TEST_CASE("a default graph id does not refer to the first graph") {
  Program program;
  CHECK(program.get_graph(program.begin_graph("first")).name == "first");
  CHECK_THROWS_AS(program.get_graph(GraphId()), Error);
}

}  // namespace kiln::test
