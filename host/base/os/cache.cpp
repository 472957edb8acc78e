#include "base/os/cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/error.hpp"

namespace kiln {

std::optional<fs::path> get_cache_directory() {
  if (const auto override_directory = get_env("KILN_CACHE_DIR")) return *override_directory;
  if (const auto xdg_directory = get_xdg_directory("XDG_CACHE_HOME", ".cache")) return *xdg_directory / "kiln";
  return std::nullopt;
}

FileLock::FileLock(const fs::path& path, std::string_view wait_message)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) return;
  is_held_ = flock(descriptor_, LOCK_EX | LOCK_NB) == 0;
  if (is_held_ || errno != EWOULDBLOCK) return;
  log_info("{}", wait_message);
  is_held_ = flock(descriptor_, LOCK_EX) == 0;
}

FileLock::~FileLock() {
  if (descriptor_ >= 0) close(descriptor_);
}

}  // namespace kiln
