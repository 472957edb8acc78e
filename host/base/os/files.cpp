#include "base/os/files.hpp"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>
#include <random>
#include <set>
#include <span>
#include <system_error>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

auto open_for_reading(const fs::path& path) {
  const auto close_file = [](std::FILE* file) { std::fclose(file); };
  std::unique_ptr<std::FILE, decltype(close_file)> file(std::fopen(path.c_str(), "rbe"));
  if (!file) throw_invalid_input("cannot read {}: {}", path.string(), get_errno_message());
  return file;
}

/// Returns whether `path` or one of its parent directories matches `pattern`. Both are lists of path components.
bool matches_pattern(std::span<const std::string> path, std::span<const std::string> pattern) {
  if (pattern.empty()) return true;
  if (path.empty()) return false;
  if (pattern.front() == "**")
    return matches_pattern(path, pattern.subspan(1)) || matches_pattern(path.subspan(1), pattern);
  return fnmatch(pattern.front().c_str(), path.front().c_str(), 0) == 0 &&
         matches_pattern(path.subspan(1), pattern.subspan(1));
}

/// `wildcard_offset` is the offset of the first `**` in `pattern`.
std::vector<fs::path> expand_recursive_glob(const std::string& pattern, size_t wildcard_offset) {
  std::vector<std::string> pattern_components = split_string(pattern.substr(wildcard_offset), '/');
  std::erase(pattern_components, "");
  std::vector<fs::path> paths;
  for (const fs::path& directory : expand_glob(pattern.substr(0, wildcard_offset) + ".")) {
    for (const fs::path& file :
         list_files_recursively(directory.has_parent_path() ? directory.parent_path() : directory)) {
      if (matches_pattern(split_string(file.lexically_relative(directory).string(), '/'), pattern_components))
        paths.push_back(file);
    }
  }
  return paths;
}

}  // namespace

MappedFile::MappedFile(const fs::path& path) {
  if (fs::exists(path) && !fs::is_regular_file(path)) throw_invalid_input("{} is not a regular file", path.string());
  const auto file = open_for_reading(path);
  const size_t size = fs::file_size(path);
  if (size == 0) return;
  void* const address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
  if (address == MAP_FAILED) throw_runtime_error("cannot map {}: {}", path.string(), get_errno_message());
  bytes_ = {static_cast<const char*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release_pages() const { madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED); }

OutputFile::OutputFile(fs::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) throw_runtime_error("cannot write {}: {}", path_.string(), get_errno_message());
}

OutputFile::~OutputFile() { close(descriptor_); }

void OutputFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written_bytes = ::write(descriptor_, bytes.data(), bytes.size());
    if (written_bytes < 0 && errno == EINVAL && (fcntl(descriptor_, F_GETFL) & O_DIRECT) != 0) {
      fcntl(descriptor_, F_SETFL, 0);
    } else if (written_bytes < 0 && errno != EINTR) {
      throw_runtime_error("cannot write {}: {}", path_.string(), get_errno_message());
    }
    bytes.remove_prefix(std::max<ssize_t>(written_bytes, 0));
  }
}

void OutputFile::enable_direct_io() const { fcntl(descriptor_, F_SETFL, O_DIRECT); }

void OutputFile::sync() {
  if (fsync(descriptor_) != 0) throw_runtime_error("cannot write {}: {}", path_.string(), get_errno_message());
}

std::string read_file(const fs::path& path, size_t max_bytes) {
  const auto file = open_for_reading(path);
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (const size_t read_bytes = std::fread(buffer.data(), 1, buffer.size(), file.get())) {
    bytes.append(buffer.data(), read_bytes);
    if (bytes.size() > max_bytes)
      throw_invalid_input("{} exceeds the size limit of {}", path.string(), format_bytes(max_bytes));
  }
  if (std::ferror(file.get()) != 0) throw_invalid_input("cannot read {}: {}", path.string(), get_errno_message());
  return bytes;
}

void write_file(const fs::path& path, std::string_view bytes) { OutputFile(path).write(bytes); }

fs::path make_temporary_path(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / fmt::format(".{}.{:08x}{:08x}.partial", path.filename().string(), random(), random());
}

TemporaryPath::~TemporaryPath() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void write_file_atomically(const fs::path& path, std::string_view bytes) {
  const TemporaryPath temporary(path);
  write_file(temporary.get_path(), bytes);
  fs::rename(temporary.get_path(), path);
}

void make_directories(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) throw_invalid_input("cannot create the directory {}: {}", path.string(), error.message());
}

std::vector<fs::path> expand_glob(const std::string& pattern) {
  if (const size_t wildcard_offset = ('/' + pattern + '/').find("/**/"); wildcard_offset != std::string::npos) {
    return expand_recursive_glob(pattern, wildcard_offset);
  }
  glob_t matches{};
  ::glob(pattern.c_str(), 0, nullptr, &matches);
  std::vector<fs::path> paths(matches.gl_pathv, matches.gl_pathv + matches.gl_pathc);
  globfree(&matches);
  return paths;
}

std::vector<fs::path> list_files_recursively(const fs::path& directory) {
  std::vector<fs::path> files;
  std::set<fs::path> visited;
  for (fs::path ancestor = fs::canonical(directory); ancestor.has_relative_path();)
    visited.insert(ancestor = ancestor.parent_path());
  // If several paths reach one directory, the choice is deterministic: non-symlinks first, then lexicographic order.
  for (std::set<std::pair<bool, fs::path>> pending = {{false, directory}}; !pending.empty();) {
    const fs::path current = pending.extract(pending.begin()).value().second;
    if (!visited.insert(fs::canonical(current)).second) continue;
    for (const fs::directory_entry& entry : fs::directory_iterator(current)) {
      if (entry.path().filename().string().starts_with('.')) continue;
      if (entry.is_directory()) pending.emplace(entry.is_symlink(), entry);
      if (entry.is_regular_file()) files.push_back(entry);
    }
  }
  std::sort(files.begin(), files.end());
  return files;
}

std::optional<std::string> get_env(const char* name) {
  const char* const value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

std::optional<fs::path> get_xdg_directory(const char* variable, const char* home_relative_default) {
  if (const auto directory = get_env(variable)) return *directory;
  if (const auto home = get_env("HOME")) return fs::path(*home) / home_relative_default;
  return std::nullopt;
}

}  // namespace kiln
