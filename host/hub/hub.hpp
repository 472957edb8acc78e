// Hugging Face Hub model repositories, stored in the same cache as huggingface_hub uses.
#pragma once

#include "base/os/files.hpp"

namespace kiln {

enum class DownloadPolicy { if_needed, never };

/// Returns the model ids that need no OWNER/ prefix, such as `gpt2`.
std::vector<std::string> list_short_model_ids();

/// Returns whether `name` is a short model id or OWNER/NAME, with an optional @REVISION. False if `name` exists
/// locally or looks like a file path.
bool is_hub_model_id(const std::string& name);

/// Returns OWNER/NAME if `path` is a snapshot directory in the Hub cache, and `path` unchanged otherwise.
std::string get_display_name(const fs::path& path);

/// A snapshot (one commit) of a repository. Without @REVISION, the cached commit is used if there is one, so a model
/// that has been downloaded needs no network access.
class HubRepository {
 public:
  explicit HubRepository(const std::string& name, DownloadPolicy download_policy = DownloadPolicy::if_needed);

  /// Downloads `filename` into `get_snapshot_directory()` unless it is cached. Returns false if it is unavailable.
  bool download_file(const std::string& filename);

  /// Returns the first of `filenames` that is cached, or else the first that can be downloaded.
  std::optional<std::string> download_first_available(const std::vector<std::string>& filenames);

  /// Throws an error for the missing file `description`, mentioning offline mode if that is the cause.
  [[noreturn]] void throw_missing_file(std::string_view description) const;

  /// Returns whether `filename` is cached or exists on the Hub, without downloading it.
  [[nodiscard]] bool has_remote_file(const std::string& filename) const;

  [[nodiscard]] bool is_cached(const std::string& filename) const;
  [[nodiscard]] fs::path get_snapshot_directory() const { return cache_directory_ / "snapshots" / commit_hash_; }

 private:
  std::string repo_id_, revision_;
  std::string commit_hash_;  // empty until resolved from the cache or the Hub
  fs::path cache_directory_;
  bool offline_;
};

}  // namespace kiln
