#pragma once

#include "base/os/files.hpp"

namespace kiln::test {

/// Writes `bytes` to `name` in a temporary directory that is removed at exit, for parsers that take a path.
inline fs::path write_temporary_file(const fs::path& name, std::string_view bytes) {
  static const struct ScopedDirectory {
    fs::path path = make_temporary_path(fs::temp_directory_path() / "kiln-fuzz");
    ~ScopedDirectory() { fs::remove_all(path); }
  } directory;
  fs::path path = directory.path / name;
  make_directories(path.parent_path());
  fs::remove(path);  // truncating an existing file instead would force a flush to disk
  write_file(path, bytes);
  return path;
}

}  // namespace kiln::test
