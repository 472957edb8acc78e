#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "base/os/files.hpp"
#include "distributed/rank_config.hpp"
#include "ops/collective_transport.hpp"

namespace kiln {

class TcpCoordinator;

/// Host-side collectives over the processes of one job. Only rank 0, the root, prints, logs and saves.
/// All ranks must make the same calls in the same order. A call throws if another rank has failed or disconnected.
class ProcessGroup final : public CollectiveTransport {
 public:
  /// Returns a group with a world size of 1, in which no call blocks.
  static ProcessGroup& get_single_process_group();

  ProcessGroup(RankConfig rank_config, TcpCoordinator* coordinator)
      : rank_config_(std::move(rank_config)), coordinator_(coordinator) {}

  [[nodiscard]] const RankConfig& get_rank_config() const { return rank_config_; }
  [[nodiscard]] i64 get_rank() const override { return rank_config_.rank; }
  [[nodiscard]] i64 get_world_size() const { return rank_config_.world_size; }

  struct Shard {
    i64 offset, count;
  };

  /// Splits `count` items into contiguous shards whose sizes differ by at most 1, and returns this rank's shard.
  [[nodiscard]] Shard get_shard(i64 count) const;

  std::vector<std::string> gather(std::string_view bytes) override;
  std::string scatter(const std::vector<std::string_view>& messages) override;
  std::string all_gather_bytes(std::string_view bytes) override;

  /// Returns rank 0's `bytes` on every rank.
  std::string broadcast(std::string_view bytes);

  using StringMap = std::map<std::string, std::string>;
  StringMap broadcast_map(const StringMap& entries);

  /// Returns all ranks' `value`, in rank order, on every rank.
  template <class T>
  std::vector<T> all_gather(const T& value) {
    std::vector<T> values(get_world_size());
    all_gather_bytes(to_byte_view(std::span(&value, 1)))
        .copy(reinterpret_cast<char*>(values.data()), get_world_size() * sizeof(T));
    return values;
  }

  /// Returns the logical OR of all ranks' `flag`.
  bool all_reduce_any(bool flag);

  /// Returns once all ranks have called it.
  void barrier() { all_reduce_any(false); }

  /// Throws an error that names the rank and the key unless all ranks pass identical `settings`.
  void check_equal_across_ranks(const StringMap& settings);

  /// Calls `function` on local rank 0 of each node first, then on the other ranks, which reuse the caches it populated.
  template <class Function>
  auto run_local_rank_zero_first(const Function& function) {
    if (rank_config_.local_rank > 0) barrier();
    auto result = function();
    if (rank_config_.local_rank == 0) barrier();
    return result;
  }

  /// After this call, a rank that blocks the others for 20 times --rank-timeout fails the job despite heartbeats.
  void enable_progress_timeout();

 private:
  RankConfig rank_config_;
  TcpCoordinator* coordinator_;
};

}  // namespace kiln
