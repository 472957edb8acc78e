#include "cuda/jit/cache.hpp"

#include <mutex>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/os/cache.hpp"

namespace kiln::cuda {

DiskCache::DiskCache() : directory_(get_cache_directory().value_or("")) {}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (directory_.empty()) return std::nullopt;
  try {
    const std::string file_name = compute_hash(key);
    const std::string entry = read_file(directory_ / file_name);
    std::string value = entry.substr(file_name.size());
    if (entry.starts_with(compute_hash(file_name + value))) return value;
  } catch (const std::exception&) {
    // Treat any error as a cache miss.
  }
  return std::nullopt;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (directory_.empty()) return;
  try {
    const std::string file_name = compute_hash(key);
    make_directories(directory_);
    write_file_atomically(directory_ / file_name, compute_hash(file_name + std::string(value)).append(value));
  } catch (const std::exception& error) {
    static std::once_flag once;
    std::call_once(once, [&] { log_info("kernels will not be cached: {}", error.what()); });
  }
}

}  // namespace kiln::cuda
