#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

namespace fs = std::filesystem;

/// A read-only memory mapping of an entire file.
class MappedFile {
 public:
  explicit MappedFile(const fs::path& path);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::string_view get_bytes() const { return bytes_; }

  /// Releases the resident pages (MADV_DONTNEED). They are paged in again on the next access.
  void release_pages() const;

 private:
  std::string_view bytes_;
};

/// A file open for writing. Every I/O error, including a full disk, throws an Error that names the path.
class OutputFile {
 public:
  explicit OutputFile(fs::path path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  void write(std::string_view bytes);

  /// Enables O_DIRECT. The first write that the kernel rejects with EINVAL, such as an unaligned one, disables it.
  void enable_direct_io() const;
  void sync();

 private:
  fs::path path_;
  int descriptor_;
};

/// Reads an entire file. Throws if it is larger than `max_bytes`.
std::string read_file(const fs::path& path, size_t max_bytes = size_t{1} << 30);

void write_file(const fs::path& path, std::string_view bytes);

/// Returns a unique hidden path in the same directory as `path`.
fs::path make_temporary_path(const fs::path& path);

/// Owns a path from make_temporary_path for a file or directory under construction. The destructor removes it unless
/// it has been renamed.
class TemporaryPath {
 public:
  explicit TemporaryPath(const fs::path& final_path) : path_(make_temporary_path(final_path)) {}
  TemporaryPath(const TemporaryPath&) = delete;
  TemporaryPath& operator=(const TemporaryPath&) = delete;
  ~TemporaryPath();

  [[nodiscard]] const fs::path& get_path() const { return path_; }

 private:
  fs::path path_;
};

/// Writes a temporary file and renames it to `path`, so that readers never see a partial file.
void write_file_atomically(const fs::path& path, std::string_view bytes);

/// Creates the directory `path` and its missing parents.
void make_directories(const fs::path& path);

/// Returns the sorted paths that match `pattern`. A `**` component matches any number of directories; a pattern that
/// contains one returns only files.
std::vector<fs::path> expand_glob(const std::string& pattern);

/// Returns the sorted files under `directory`, skipping hidden entries. Follows symlinks, but never enters a directory
/// twice or enters an ancestor of `directory`.
std::vector<fs::path> list_files_recursively(const fs::path& directory);

/// Returns the environment variable `name`. An empty value is treated as unset.
std::optional<std::string> get_env(const char* name);

/// Returns an XDG base directory: the environment variable `variable` if set, otherwise $HOME/`home_relative_default`.
std::optional<fs::path> get_xdg_directory(const char* variable, const char* home_relative_default);

template <class T>
std::string_view to_byte_view(std::span<T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

/// Reads a T at byte `offset`, which need not be aligned.
template <class T>
T read_value(std::string_view bytes, size_t offset) {
  T value{};
  bytes.substr(offset).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

}  // namespace kiln
