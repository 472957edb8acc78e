#include "distributed/rank_config.hpp"

#include <algorithm>
#include <charconv>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/os/files.hpp"

namespace kiln {
namespace {

/// Names of the environment variables that a launcher sets.
struct LauncherVariables {
  const char *rank, *world_size, *local_rank;
  const char* local_world_size;     // null if the launcher has none
  const char* job_id_variables[2];  // their values are equal on all ranks and rarely equal between jobs
};

/// Slurm is last because the other launchers often run inside a Slurm job. SLURM_STEP_NUM_TASKS, unlike SLURM_NTASKS,
/// is set only by srun.
constexpr LauncherVariables kLaunchers[] = {
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"MASTER_PORT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"SLURM_JOB_ID"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", nullptr, {"SLURM_JOB_ID", "SLURM_STEP_ID"}}};

/// Default ports lie below the ephemeral range and below torchrun's own MASTER_PORT, which defaults to 29500.
constexpr int kMinDefaultPort = 20000;
constexpr int kDefaultPortCount = 8000;

i64 parse_integer(std::string_view name, std::string_view text, i64 min_value, i64 max_value) {
  i64 number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < min_value || number > max_value) {
    throw_invalid_input("{} is {}; use an integer from {} to {}", name, text, min_value, max_value);
  }
  return number;
}

i64 get_env_integer(const char* name, i64 min_value, i64 max_value) {
  return parse_integer(name, get_env(name).value_or(""), min_value, max_value);
}

std::string get_root_host() {
  if (const auto address = get_env("MASTER_ADDR")) return *address;
  if (const auto nodes = get_env("SLURM_STEP_NODELIST")) return parse_first_slurm_host(*nodes);
  throw_invalid_input(
      "the job spans multiple nodes, but the launcher does not provide the host of rank 0; specify it with --meet "
      "HOST");
}

std::string make_job_id(const LauncherVariables& launcher, i64 world_size) {
  std::string job_id = std::to_string(world_size);
  for (const char* variable_name : launcher.job_id_variables)
    job_id += variable_name != nullptr ? " " + get_env(variable_name).value_or("") : "";
  return job_id;
}

}  // namespace

std::optional<RankConfig> read_launcher_rank_config(const std::string& rendezvous_address) {
  const LauncherVariables* const launcher =
      std::find_if(std::begin(kLaunchers), std::end(kLaunchers), [](const LauncherVariables& candidate) {
        return get_env(candidate.rank) && get_env(candidate.world_size) && get_env(candidate.local_rank);
      });
  if (launcher == std::end(kLaunchers)) return std::nullopt;
  RankConfig rank_config{.world_size = get_env_integer(launcher->world_size, 1, kMaxWorldSize)};
  if (rank_config.world_size == 1) return std::nullopt;
  rank_config.rank = get_env_integer(launcher->rank, 0, rank_config.world_size - 1);
  rank_config.local_rank = get_env_integer(launcher->local_rank, 0, rank_config.world_size - 1);
  rank_config.job_id = make_job_id(*launcher, rank_config.world_size);

  const size_t colon = rendezvous_address.find(':');
  rank_config.port =
      colon != std::string::npos
          ? parse_integer("the port of --meet", rendezvous_address.substr(colon + 1), 1, 65535)
          : kMinDefaultPort + std::stoi(compute_hash(rank_config.job_id).substr(0, 6), nullptr, 16) % kDefaultPortCount;
  const bool is_single_node = launcher->local_world_size != nullptr
                                  ? get_env(launcher->local_world_size) == std::to_string(rank_config.world_size)
                                  : get_env("SLURM_STEP_NUM_NODES") == "1";
  if (is_single_node) return rank_config;
  const std::string host =
      rendezvous_address.empty() || colon == 0 ? get_root_host() : rendezvous_address.substr(0, colon);
  if (host != "localhost") rank_config.host = host;
  return rank_config;
}

std::string parse_first_slurm_host(const std::string& node_list) {
  std::string host;
  for (size_t offset = 0; offset < node_list.size() && node_list[offset] != ','; ++offset) {
    if (node_list[offset] != '[') {
      host += node_list[offset];
      continue;
    }
    host += node_list.substr(offset + 1, node_list.find_first_of(",-]", offset) - offset - 1);
    offset = std::min(node_list.find(']', offset), node_list.size());
  }
  return host;
}

}  // namespace kiln
