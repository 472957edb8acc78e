#include "data/shard_cache.hpp"

#include <sys/stat.h>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/os/cache.hpp"

namespace kiln {
namespace {

using MappedFiles = std::vector<std::shared_ptr<const MappedFile>>;

MappedFiles map_directory_files(const fs::path& directory) {
  MappedFiles files;
  for (const fs::path& path : list_files_recursively(directory))
    files.push_back(std::make_shared<const MappedFile>(path));
  return files;
}

/// Returns the suffix of a cache entry's name, so that a truncated or partially deleted entry is a cache miss.
std::string hash_file_sizes(const fs::path& directory) {
  std::string sizes;
  for (const fs::path& path : list_files_recursively(directory)) sizes += fmt::format("{} ", fs::file_size(path));
  return compute_hash(sizes);
}

}  // namespace

MappedFiles get_or_create_cached_shards(std::string_view source_key, std::string_view version_key,
                                        const std::function<void(const fs::path&)>& write_shards) {
  // Without a home directory, use a path that cannot be created: the shared temporary directory is unsuitable for a
  // persistent cache.
  const fs::path source_directory = get_cache_directory().value_or("/dev/null") / "tokens" / compute_hash(source_key);
  std::error_code ignored;
  fs::create_directories(source_directory, ignored);
  const FileLock lock(source_directory.string() + ".lock",
                      "waiting for another kiln process to tokenize the same text");
  if (!lock.is_held()) {
    log_info("tokens will not be cached; set KILN_CACHE_DIR to a writable directory that supports file locks");
    const TemporaryPath temporary(fs::temp_directory_path() / "kiln-tokens");  // mappings stay valid after deletion
    make_directories(temporary.get_path());
    write_shards(temporary.get_path());
    return map_directory_files(temporary.get_path());
  }

  const auto make_entry_path = [&](const fs::path& directory) {
    return source_directory / (compute_hash(version_key) + '-' + hash_file_sizes(directory));
  };
  for (const fs::directory_entry& entry : fs::directory_iterator(source_directory)) {
    if (entry.is_directory() && entry.path() == make_entry_path(entry)) return map_directory_files(entry);
    fs::remove_all(entry, ignored);
  }
  const TemporaryPath temporary(source_directory / "shards");
  make_directories(temporary.get_path());
  write_shards(temporary.get_path());
  const fs::path entry = make_entry_path(temporary.get_path());
  fs::rename(temporary.get_path(), entry);
  return map_directory_files(entry);
}

std::string get_file_fingerprint(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw_invalid_input("cannot read the file: {}", get_errno_message());
  return fmt::format("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

}  // namespace kiln
