// Utilities common to kiln's on-disk caches.
#pragma once

#include "base/os/files.hpp"

namespace kiln {

/// Returns KILN_CACHE_DIR if it is set, otherwise `kiln` under the XDG cache directory.
std::optional<fs::path> get_cache_directory();

/// Exclusive flock on a file. One process populates a cache entry while other processes, such as other ranks, wait.
class FileLock {
 public:
  /// Blocks until the lock is acquired. Logs `wait_message` if another process holds it.
  FileLock(const fs::path& path, std::string_view wait_message);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

  /// False if the lock file cannot be opened for writing or its file system does not support locks.
  [[nodiscard]] bool is_held() const { return is_held_; }

 private:
  int descriptor_;
  bool is_held_ = false;
};

}  // namespace kiln
