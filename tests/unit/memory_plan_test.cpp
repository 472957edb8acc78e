#include <random>

#include "bench/train_benchmark.hpp"
#include "cuda/lowering/registry.hpp"
#include "support/test_utils.hpp"
#include "train/trainer.hpp"

namespace kiln::test {

TEST_CASE("buffers with overlapping live ranges never overlap in memory") {
  std::mt19937 rng(1);
  for (int trial = 0; trial < 200; ++trial) {
    Program program;
    program.begin_graph("random");
    std::vector<Tensor> tensors;
    tensors.reserve(20);
    for (int i = 0; i < 20; ++i) {
      tensors.push_back(program.create_tensor("t", i < 2 ? Lifetime::persistent : Lifetime::temporary, DType::f32, 1,
                                              1 + static_cast<i64>(rng() % 500)));
    }
    std::map<int, std::pair<int, int>> live_ranges = {{0, {0, 99}}, {1, {0, 99}}};
    for (int step = 0; step < 25; ++step) {
      const Cast op{tensors[rng() % 20], tensors[rng() % 20]};
      program.record_op("step", op);
      for (const int buffer : {op.source.buffer_index, op.destination.buffer_index}) {
        int& last_use = live_ranges.try_emplace(buffer, step, step).first->second.second;
        last_use = std::max(last_use, step);
      }
    }
    const Plan plan = make_plan(program, get_cpu_device().variant_registry);
    for (const auto& [a, range_a] : live_ranges) {
      REQUIRE(plan.buffer_offsets[a] % kAlignment == 0);
      REQUIRE(plan.buffer_offsets[a] + tensors[a].get_size_bytes() <= plan.get_total_bytes());
      for (const auto& [b, range_b] : live_ranges) {
        const bool are_both_live = a != b && range_a.first <= range_b.second && range_b.first <= range_a.second;
        if (are_both_live && plan.buffer_offsets[a] <= plan.buffer_offsets[b])
          REQUIRE(plan.buffer_offsets[a] + tensors[a].get_size_bytes() <= plan.buffer_offsets[b]);
      }
    }
  }
}

TEST_CASE("temporary buffers are initialized to NaN so tests detect uninitialized reads") {
  Program program;
  const Cast copy{program.create_tensor("", Lifetime::temporary, DType::f32, 1, 5),
                  program.create_tensor("", Lifetime::persistent, DType::f32, 1, 5)};
  const size_t graph_index = program.begin_graph("copy");
  program.record_op("copy", copy);
  const Executable executable(*get_cpu_device().backend, program,
                              make_plan(program, get_cpu_device().variant_registry));
  executable.run_graph(graph_index);
  for (const float value : executable.download(copy.destination)) CHECK(std::isnan(value));
}

TEST_CASE("the memory plan for gpt2-124m at batch size 64 and sequence length 1024 fits in 22 GiB") {
  const Device h100{.compiler = cuda::Compiler{},
                    .variant_registry = cuda::make_variant_registry({90, 132}),
                    .precision = DType::bf16};
  const TrainingPlan training_plan = plan_training(ModelConfig{}, {64, 1024}, h100, 1);
  CHECK(training_plan.training_program.batch_inputs.batch_size == 64);
  CHECK(training_plan.plan.get_total_bytes() <= i64{22} << 30);
}

TEST_CASE("hidden size 1600 with 25 heads selects the same variants as 768 with 12 heads") {
  const Device h100{.compiler = cuda::Compiler{},
                    .variant_registry = cuda::make_variant_registry({90, 132}),
                    .precision = DType::bf16};
  const auto list_variants = [&](const ModelConfig& config) {
    std::string names;
    const TrainingPlan training_plan = plan_training(config, {8, 1024}, h100, 1);
    for (const auto& graph : training_plan.plan.nodes) {
      for (const Plan::NodePlan& node : graph) names += fmt::format("{} ", node.variant);
    }
    return names;
  };
  CHECK(list_variants({.hidden_size = 1600, .num_layers = 1, .num_heads = 25, .intermediate_size = 6400}) ==
        list_variants({.num_layers = 1}));
}

TEST_CASE("a memory limit triggers gradient accumulation first and activation recomputation second") {
  Device h100{.compiler = cuda::Compiler{},
              .variant_registry = cuda::make_variant_registry({90, 132}),
              .precision = DType::bf16};
  const auto plan_with_limit = [&](i64 limit_gib, i64 micro_batch_size) {
    h100.memory_limit_bytes = limit_gib << 30;
    const TrainingPlan result = plan_training(ModelConfig{}, {64, 1024, micro_batch_size}, h100, 1);
    CHECK(result.plan.get_total_bytes() <= limit_gib << 30);
    return std::pair(result.training_program.batch_inputs.batch_size, result.training_program.recompute_level);
  };
  CHECK(plan_with_limit(14, 0) == std::pair(i64{32}, RecomputeLevel::none));
  CHECK(plan_with_limit(6, 0).second == RecomputeLevel::none);
  CHECK(plan_with_limit(14, 64) == std::pair(i64{64}, RecomputeLevel::mlp));
  CHECK(plan_with_limit(8, 64) == std::pair(i64{64}, RecomputeLevel::norms_and_qkv));
  CHECK_CONTAINS(expect_invalid_input([&] { plan_with_limit(1, 0); }), "--memory-limit allows 1");
}

namespace {

void check_activation_recomputation(Device device) {
  const Model model{.config = {.vocab_size = 50,
                               .max_seq_len = 96,
                               .hidden_size = 64,
                               .num_layers = 16,
                               .num_heads = 1,
                               .intermediate_size = 256,
                               .attention_dropout = 0.1F,
                               .residual_dropout = 0.1F}};
  const BatchShape shape{16, 96, 16};
  std::vector<std::vector<float>> gradients;
  for (const RecomputeLevel level : {RecomputeLevel::none, RecomputeLevel::mlp, RecomputeLevel::norms_and_qkv}) {
    Trainer trainer(device, model, shape, {}, 1);
    REQUIRE(trainer.get_program().recompute_level == level);
    trainer.run_steps(
        1, 1, [&](i64) { return make_random_batch(shape, 50, 1); }, [](const StepResult&) { return true; });
    gradients.push_back(trainer.get_executable().download(trainer.get_program().parameters.get_all().front().gradient));
    device.memory_limit_bytes = trainer.get_executable().get_plan().get_total_bytes() - 1;
  }
  CHECK(gradients[1] == gradients[0]);
  CHECK(gradients[2] == gradients[0]);
}

}  // namespace

TEST_CASE("activation recomputation produces bitwise identical gradients" * use_all_cores()) {
  check_activation_recomputation(open_device({.device = "cpu", .quiet = true}));
}
GPU_TEST_CASE("activation recomputation produces bitwise identical gradients") {
  check_activation_recomputation(open_device({.device = "cuda", .quiet = true}));
}

TEST_CASE("an oversized batch is split into micro-batches and an oversized model is rejected with both sizes") {
  const ModelConfig deep_config{
      .vocab_size = 256, .hidden_size = 64, .num_layers = 1024, .num_heads = 1, .intermediate_size = 1024};
  const TrainingPlan training_plan = plan_training(deep_config, {1000, 64}, get_cpu_device(), 1);
  CHECK(training_plan.training_program.batch_inputs.batch_size < 1000);

  const Model huge_model{.config = {.hidden_size = 65536, .num_layers = 100, .num_heads = 512}};
  const std::string message = expect_invalid_input([&] { Trainer(get_cpu_device(), huge_model, {4, 8}, {}, 1); });
  CHECK_CONTAINS(message, "the memory plan requires 75.");
  CHECK_CONTAINS(message, "bytes) free");
}

}  // namespace kiln::test
