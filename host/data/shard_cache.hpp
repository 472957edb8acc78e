#pragma once

#include <functional>
#include <memory>

#include "base/os/files.hpp"

namespace kiln {

/// Returns the cached shards, memory-mapped and sorted by name. On a miss or an incomplete entry, calls `write_shards`
/// with a directory to fill. One `version_key` is kept per `source_key`, so editing a file does not grow the cache.
std::vector<std::shared_ptr<const MappedFile>> get_or_create_cached_shards(
    std::string_view source_key, std::string_view version_key,
    const std::function<void(const fs::path&)>& write_shards);

/// Returns the file's size, mtime and ctime. The ctime changes on every write, even if size and mtime are preserved.
std::string get_file_fingerprint(const fs::path& path);

}  // namespace kiln
