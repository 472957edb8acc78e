// Single-process tests of parameter, gradient and batch sharding across ranks, and of one-bit compression.
#include <cstdlib>

#include "math/one_bit.h"
#include "model/training_program.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {
namespace {

TrainingProgram build_gpt2_program(const DataParallelConfig& data_parallel_config, bool accumulates_gradients = false) {
  return {ModelConfig{},
          {.batch_size = 1, .seq_len = 1024, .precision = DType::bf16, .data_parallel_config = data_parallel_config},
          accumulates_gradients,
          1};
}

i64 count_first_moment_bytes(const TrainingProgram& training_program) {
  i64 bytes = 0;
  for (const Tensor& moment : training_program.moments.exp_avg) bytes += moment.get_size_bytes();
  return bytes;
}

/// Compresses and decompresses one row with the reference ops, carrying the error feedback between calls.
struct OneBitCodec {
  static constexpr i64 kElementCount = 64;
  std::vector<float> values = std::vector<float>(kElementCount), error_feedback = values, decoded = values;
  std::vector<u32> compressed = std::vector<u32>(count_code_words(kElementCount));

  void round_trip() {
    const auto get_bytes = [](auto& vector) { return reinterpret_cast<std::byte*>(vector.data()); };
    const BufferTable memory{{get_bytes(values), get_bytes(error_feedback), get_bytes(decoded), get_bytes(compressed)}};
    const auto make_row_tensor = [](int buffer) { return Tensor{buffer, 0, DType::f32, 1, kElementCount}; };
    const Tensor compressed_tensor{3, 0, DType::i32, 1, count_code_words(kElementCount)};
    OneBitCompress{make_row_tensor(0), make_row_tensor(1), compressed_tensor}.run_reference(memory);
    OneBitDecompress{compressed_tensor, make_row_tensor(2)}.run_reference(memory);
  }
};

/// Returns the rank config that a process derives from the environment `variables`, which are set only during the call.
std::optional<RankConfig> get_rank_config_from_env(const std::map<std::string, std::string>& variables,
                                                   const std::string& rendezvous_address = "") {
  const auto unset_variables = [&](void*) {
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
  };
  const std::shared_ptr<void> env_guard(nullptr, unset_variables);
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  return read_launcher_rank_config(rendezvous_address);
}

}  // namespace

TEST_CASE(
    "each weight belongs to one rank and layer matrices are not split and optimizer state scales as 1 / world_size") {
  const i64 single_rank_bytes = count_first_moment_bytes(build_gpt2_program({}));
  for (const i64 world_size : {2, 3, 8, 32}) {
    std::map<std::string, i64> unowned_counts;
    for (i64 rank = 0; rank < world_size; ++rank) {
      const TrainingProgram training_program = build_gpt2_program({rank, world_size});
      if (world_size <= 8)
        CHECK(count_first_moment_bytes(training_program) * world_size <= single_rank_bytes + single_rank_bytes / 10000);
      CHECK(count_first_moment_bytes(training_program) * world_size <= single_rank_bytes + single_rank_bytes / 4);
      for (const Parameter& parameter : training_program.parameters.get_all()) {
        const i64 element_count = parameter.view_unpadded(parameter.master).size();
        i64& unowned_count = unowned_counts.try_emplace(parameter.name, element_count).first->second;
        const auto shard = training_program.sharding.find_local_range(parameter);
        if (!shard) continue;
        CHECK(shard->offset == parameter.get_element_offset() + element_count - unowned_count);
        CHECK((shard->count == element_count || !parameter.is_linear_weight()));
        unowned_count -= shard->count;
      }
    }
    for (const auto& entry : unowned_counts) CHECK_MESSAGE(entry.second == 0, entry.first);
  }
}

TEST_CASE("each gradient is reduced once per step after its last use and most reductions overlap the backward pass") {
  const TrainingProgram training_program = build_gpt2_program({1, 4}, true);
  for (const i64 micro_batch_count : {1, 3}) {
    i64 sent_bytes = 0;
    i64 overlapped_bytes = 0;
    for (i64 micro_step = 0; micro_step < micro_batch_count; ++micro_step) {
      const std::vector<OpNode>& nodes =
          training_program.program.get_graph(training_program.get_micro_step_graph(micro_step, micro_batch_count))
              .nodes;
      for (auto node = nodes.begin(); node != nodes.end(); ++node) {
        const auto* const bucket = std::get_if<Collective>(&node->op);
        if (bucket == nullptr) continue;
        CHECK(micro_step == micro_batch_count - 1);
        CHECK(bucket->values.get_size_bytes() <= i64{32} << 20);
        CHECK(std::all_of(node + 1, nodes.end(), [&](const OpNode& later_node) {
          return find_overlapping_operands(later_node.op, bucket->values).empty();
        }));
        sent_bytes += bucket->values.get_size_bytes();
        if (std::any_of(node, nodes.end(), [](const OpNode& later_node) { return count_flops(later_node.op) > 0; })) {
          overlapped_bytes += bucket->values.get_size_bytes();
        }
      }
    }
    CHECK(sent_bytes == count_first_moment_bytes(build_gpt2_program({})));
    CHECK(overlapped_bytes > sent_bytes * 6 / 10);
  }
}

TEST_CASE("one-bit compression sends at least 12 times fewer bytes than bf16") {
  for (const i64 world_size : {2, 8, 64}) {
    const i64 uncompressed_bytes = 2 * get_element_bytes(DType::bf16) *
                                   build_gpt2_program({}).parameters.count_elements() * (world_size - 1) / world_size;
    CHECK(build_gpt2_program({0, world_size, GradientReduceDType::bf16}).count_bytes_sent() >= uncompressed_bytes);
    CHECK(12 * build_gpt2_program({0, world_size, GradientReduceDType::one_bit}).count_bytes_sent() <=
          uncompressed_bytes);
  }
}

TEST_CASE("one-bit compression stores the mean of each sign and error feedback compensates for the remainder") {
  OneBitCodec codec;
  for (i64 i = 0; i < OneBitCodec::kElementCount; ++i) codec.values[i] = std::array{1.0F, -0.25F, 3.0F, -0.75F}[i % 4];
  codec.round_trip();
  for (i64 i = 0; i < OneBitCodec::kElementCount; ++i) {
    CHECK(codec.decoded[i] == (i % 2 == 0 ? 2 : -0.5));
    CHECK(codec.error_feedback[i] == codec.values[i] - codec.decoded[i]);
  }
  constexpr int kIterationCount = 1000;
  std::vector<float> mean(OneBitCodec::kElementCount);
  for (int iteration = 0; iteration < kIterationCount; ++iteration) {
    codec.round_trip();
    for (i64 i = 0; i < OneBitCodec::kElementCount; ++i) mean[i] += codec.decoded[i] / kIterationCount;
  }
  CHECK(compute_relative_error(mean, codec.values) < 0.01);

  const std::vector<float> saved_error_feedback = codec.error_feedback;
  codec.values[5] = INFINITY;
  codec.round_trip();
  CHECK_FALSE(std::isfinite(codec.decoded[5]));
  CHECK(codec.error_feedback == saved_error_feedback);
}

TEST_CASE("ranks receive contiguous disjoint batch shards whose sizes differ by at most one") {
  for (const i64 batch_size : {0, 1, 5, 12}) {
    i64 expected_offset = 0;
    for (i64 rank = 0; rank < 4; ++rank) {
      const auto [offset, count] = ProcessGroup({.rank = rank, .world_size = 4}, nullptr).get_shard(batch_size);
      CHECK(offset == expected_offset);
      CHECK((count == batch_size / 4 || count == ceil_div(batch_size, 4)));
      expected_offset += count;
    }
    CHECK(expected_offset == batch_size);
  }
}

TEST_CASE("the rank config is read from srun or mpirun or torchrun environment variables") {
  std::map<std::string, std::string> slurm = {{"SLURM_PROCID", "9"}, {"SLURM_LOCALID", "1"}, {"SLURM_NTASKS", "16"}};
  CHECK_FALSE(get_rank_config_from_env(slurm));  // an sbatch script without srun
  slurm.insert({{"SLURM_STEP_NUM_TASKS", "16"}, {"SLURM_STEP_NODELIST", "gpu-[07-08,11],big"}});
  const RankConfig srun = get_rank_config_from_env(slurm).value();
  CHECK(std::tuple(srun.rank, srun.world_size, srun.local_rank, srun.host) == std::tuple(9, 16, 1, "gpu-07"));

  slurm.insert({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "2"}});
  CHECK(get_rank_config_from_env(slurm).value().world_size == 2);
  CHECK(get_rank_config_from_env(slurm).value().is_local());
  slurm["RANK"] = "2";
  CHECK_CONTAINS(expect_invalid_input([&] { get_rank_config_from_env(slurm); }), "RANK is 2");

  const std::map<std::string, std::string> mpi = {
      {"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}};
  CHECK_CONTAINS(expect_invalid_input([&] { get_rank_config_from_env(mpi); }), "--meet HOST");
  const RankConfig mpirun = get_rank_config_from_env(mpi, "first:4000").value();
  CHECK(std::tuple(mpirun.host, mpirun.port) == std::tuple("first", 4000));
}

}  // namespace kiln::test
