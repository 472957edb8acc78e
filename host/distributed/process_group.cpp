#include "distributed/process_group.hpp"

#include <algorithm>

#include "base/json.hpp"
#include "distributed/tcp_coordinator.hpp"

namespace kiln {
namespace {

/// Uses MessagePack because JSON text cannot hold arbitrary bytes.
std::string serialize_map(const ProcessGroup::StringMap& entries) {
  std::string bytes;
  Json::to_msgpack(Json(entries), bytes);
  return bytes;
}

ProcessGroup::StringMap deserialize_map(const std::string& bytes) {
  return Json::from_msgpack(bytes).get<ProcessGroup::StringMap>();
}

}  // namespace

ProcessGroup& ProcessGroup::get_single_process_group() {
  static ProcessGroup group({}, nullptr);
  return group;
}

ProcessGroup::Shard ProcessGroup::get_shard(i64 count) const {
  const auto get_shard_offset = [&](i64 rank) {
    return rank * (count / get_world_size()) + std::min(rank, count % get_world_size());
  };
  return {get_shard_offset(get_rank()), get_shard_offset(get_rank() + 1) - get_shard_offset(get_rank())};
}

std::vector<std::string> ProcessGroup::gather(std::string_view bytes) {
  if (!is_root()) {
    coordinator_->send(0, bytes);
    return {};
  }
  std::vector<std::string> messages = {std::string(bytes)};
  for (i64 peer = 1; peer < get_world_size(); ++peer) messages.push_back(coordinator_->receive(peer));
  return messages;
}

std::string ProcessGroup::scatter(const std::vector<std::string_view>& messages) {
  if (!is_root()) return coordinator_->receive(0);
  for (i64 peer = 1; peer < get_world_size(); ++peer) coordinator_->send(peer, messages[peer]);
  return std::string(messages.front());
}

std::string ProcessGroup::broadcast(std::string_view bytes) { return scatter(std::vector(get_world_size(), bytes)); }

std::string ProcessGroup::all_gather_bytes(std::string_view bytes) {
  std::string concatenated;
  for (const std::string& message : gather(bytes)) concatenated += message;
  return broadcast(concatenated);
}

bool ProcessGroup::all_reduce_any(bool flag) { return !all_gather_bytes(flag ? "y" : "").empty(); }

ProcessGroup::StringMap ProcessGroup::broadcast_map(const StringMap& entries) {
  return deserialize_map(broadcast(serialize_map(entries)));
}

void ProcessGroup::check_equal_across_ranks(const StringMap& settings) {
  const std::vector<std::string> messages = gather(serialize_map(settings));
  for (size_t peer = 1; peer < messages.size(); ++peer) {
    const StringMap peer_settings = deserialize_map(messages[peer]);
    const auto get_value = [](const StringMap& entries, const std::string& key) {
      return entries.contains(key) ? entries.at(key) : "unset";
    };
    for (const StringMap* key_source : {&settings, &peer_settings}) {
      for (const auto& [key, unused] : *key_source) {
        if (get_value(peer_settings, key) == get_value(settings, key)) continue;
        throw_invalid_input("the ranks differ in {}: rank {} has {}, and rank 0 has {}", key, peer,
                            get_value(peer_settings, key), get_value(settings, key));
      }
    }
  }
  broadcast({});  // barrier: no rank continues until rank 0 has compared the settings
}

void ProcessGroup::enable_progress_timeout() {
  if (coordinator_ != nullptr) coordinator_->enable_progress_timeout();
}

}  // namespace kiln
