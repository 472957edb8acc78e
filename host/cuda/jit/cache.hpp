#pragma once

#include <optional>
#include <string>

#include "base/os/files.hpp"

namespace kiln::cuda {

/// A directory of cached values, each in a file named by the hash of its key. Entries are written atomically (by
/// rename) and include a checksum, so concurrent processes are safe. A missing, full or corrupt directory only causes
/// misses.
class DiskCache {
 public:
  /// Uses KILN_CACHE_DIR, or `kiln` in the XDG cache directory.
  DiskCache();
  explicit DiskCache(fs::path directory) : directory_(std::move(directory)) {}

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

  /// Returns an empty path if no cache directory could be determined.
  [[nodiscard]] const fs::path& get_directory() const { return directory_; }

 private:
  fs::path directory_;
};

}  // namespace kiln::cuda
