#include "hub/hub.hpp"

#include <algorithm>
#include <map>

#include "base/error.hpp"
#include "base/os/cache.hpp"
#include "base/text.hpp"
#include "hub/download.hpp"

namespace kiln {
namespace {

constexpr std::string_view kCachePrefix = "models--";

const std::map<std::string, std::string>& get_default_owners() {
  static const std::map<std::string, std::string> by_short_name = {{"gpt2", "openai-community"},
                                                                   {"gpt2-medium", "openai-community"},
                                                                   {"gpt2-large", "openai-community"},
                                                                   {"gpt2-xl", "openai-community"},
                                                                   {"distilgpt2", "distilbert"}};
  return by_short_name;
}

/// Returns whether each slash-separated component is a valid Hub name. Such a path cannot escape the cache directory.
bool is_valid_repo_path(const std::string& path) {
  constexpr size_t kMaxPathLength = 200;  // the Hub allows 96 characters each for the owner and the name
  if (path.size() > kMaxPathLength) return false;
  const auto is_allowed_character = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  const std::vector<std::string> components = split_string(path, '/');
  return !path.empty() && !path.ends_with('/') &&
         std::all_of(components.begin(), components.end(), [&](const std::string& component) {
           return !component.empty() && component[0] != '.' &&
                  std::all_of(component.begin(), component.end(), is_allowed_character);
         });
}

fs::path get_repo_cache_directory(std::string repo_id) {
  if (const size_t slash = repo_id.find('/'); slash != std::string::npos) repo_id.replace(slash, 1, "--");
  const fs::path root =
      get_env("HF_HUB_CACHE").value_or(get_env("HUGGINGFACE_HUB_CACHE").value_or(get_hf_home() / "hub"));
  return root / (std::string(kCachePrefix) + repo_id);
}

void write_cache_file(const fs::path& path, std::string_view text) {
  make_directories(path.parent_path());
  write_file_atomically(path, text);
}

}  // namespace

std::vector<std::string> list_short_model_ids() {
  std::vector<std::string> names;
  for (const auto& entry : get_default_owners()) names.push_back(entry.first);
  return names;
}

bool is_hub_model_id(const std::string& name) {
  const std::string repo_id = name.substr(0, name.find('@'));
  if (!is_valid_repo_path(repo_id)) return false;
  if (repo_id != name && !is_valid_repo_path(name.substr(repo_id.size() + 1))) return false;
  if (std::error_code ignored_error; fs::exists(name, ignored_error)) return false;
  // A mistyped local path such as runs/12 or models/a.bin must not trigger a Hub request.
  const std::vector<std::string> components = split_string(repo_id, '/');
  return get_default_owners().contains(repo_id) || (components.size() == 2 && !fs::is_directory(components[0]) &&
                                                    !name.ends_with(".json") && !name.ends_with(".bin"));
}

std::string get_display_name(const fs::path& path) {
  std::string name = path.parent_path().parent_path().filename();
  if (path.parent_path().filename() != "snapshots" || !name.starts_with(kCachePrefix)) return path;
  name.erase(0, kCachePrefix.size());
  if (const size_t dashes = name.find("--"); dashes != std::string::npos) name.replace(dashes, 2, "/");
  return name;
}

HubRepository::HubRepository(const std::string& name, DownloadPolicy download_policy)
    : repo_id_(name.substr(0, name.find('@'))),
      revision_(repo_id_ == name ? "main" : name.substr(repo_id_.size() + 1)),
      offline_(download_policy == DownloadPolicy::never || is_offline_mode()) {
  const bool has_revision = repo_id_ != name;
  // huggingface_hub caches a short id separately from OWNER/NAME. Reuse that entry if it exists, but never create it.
  if (get_default_owners().contains(repo_id_) && !fs::exists(get_repo_cache_directory(repo_id_))) {
    repo_id_ = get_default_owners().at(repo_id_) + '/' + repo_id_;
  }
  cache_directory_ = get_repo_cache_directory(repo_id_);
  const fs::path ref_path = cache_directory_ / "refs" / revision_;
  if (is_commit_hash(revision_)) {
    commit_hash_ = revision_;
  } else if ((offline_ || !has_revision) && fs::is_regular_file(ref_path)) {
    if (const std::string commit_hash = read_file(ref_path, 1 << 10).substr(0, 40); is_commit_hash(commit_hash))
      commit_hash_ = commit_hash;
  }
}

bool HubRepository::is_cached(const std::string& filename) const {
  return !commit_hash_.empty() && fs::exists(get_snapshot_directory() / filename);
}

bool HubRepository::download_file(const std::string& filename) {
  if (is_cached(filename)) return true;
  if (offline_ || (!commit_hash_.empty() && fs::exists(cache_directory_ / ".no_exist" / commit_hash_ / filename)))
    return false;
  const RemoteFileMetadata metadata =
      fetch_metadata(make_hub_url(repo_id_, commit_hash_.empty() ? revision_ : commit_hash_, filename));
  if (commit_hash_.empty() && !metadata.commit_hash.empty()) {
    commit_hash_ = metadata.commit_hash;
    write_cache_file(cache_directory_ / "refs" / revision_, commit_hash_);
  }
  if (!metadata.exists) {
    if (!metadata.commit_hash.empty()) write_cache_file(cache_directory_ / ".no_exist" / commit_hash_ / filename, "");
    return false;
  }

  // huggingface_hub acquires the same lock, so only one process downloads a file at a time.
  const fs::path lock_directory = cache_directory_.parent_path() / ".locks" / cache_directory_.filename();
  make_directories(lock_directory);
  const FileLock lock(lock_directory / (metadata.checksum + ".lock"), "waiting for another download of the same file");
  if (is_cached(filename)) return true;
  const fs::path blob = cache_directory_ / "blobs" / metadata.checksum;
  make_directories(blob.parent_path());
  make_directories(get_snapshot_directory());
  if (!fs::exists(blob))
    download_blob(make_hub_url(repo_id_, commit_hash_, filename), metadata, blob, repo_id_ + '/' + filename);
  std::error_code symlink_error;
  fs::create_symlink(blob.lexically_relative(get_snapshot_directory()), get_snapshot_directory() / filename,
                     symlink_error);
  if (symlink_error && !is_cached(filename)) fs::rename(blob, get_snapshot_directory() / filename);
  return true;
}

std::optional<std::string> HubRepository::download_first_available(const std::vector<std::string>& filenames) {
  auto it = std::find_if(filenames.begin(), filenames.end(), [&](const auto& filename) { return is_cached(filename); });
  if (it == filenames.end())
    it =
        std::find_if(filenames.begin(), filenames.end(), [&](const auto& filename) { return download_file(filename); });
  return it == filenames.end() ? std::nullopt : std::optional(*it);
}

bool HubRepository::has_remote_file(const std::string& filename) const {
  return is_cached(filename) || (!offline_ && fetch_metadata(make_hub_url(repo_id_, commit_hash_, filename)).exists);
}

void HubRepository::throw_missing_file(std::string_view description) const {
  if (offline_) {
    throw_invalid_input("{} of {} is not in the cache {}; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it",
                        description, repo_id_, cache_directory_.parent_path().string());
  }
  if (commit_hash_.empty()) {
    throw_invalid_input("{} is not a local file or directory, and the Hub has no such model with {} at revision {}",
                        repo_id_, description, revision_);
  }
  throw_invalid_input("the Hub repository {} does not contain {}", repo_id_, description);
}

}  // namespace kiln
