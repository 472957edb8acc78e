#pragma once

#include <optional>

#include "base/os/files.hpp"

namespace kiln {

/// A dlopen handle. The library stays loaded until unload() is called or the process exits.
class SharedLibrary {
 public:
  /// `name` is a path, or a file name for the dynamic loader to resolve. Throws if the library cannot be loaded.
  explicit SharedLibrary(const fs::path& name);

  /// Like the constructor, but returns nullopt if the library cannot be loaded.
  static std::optional<SharedLibrary> try_load(const fs::path& name);

  /// Throws if the library has no symbol `name`.
  [[nodiscard]] void* get_symbol(const char* name) const;
  [[nodiscard]] fs::path get_path() const;

  /// Invalidates this handle, its copies and the addresses that get_symbol returned.
  void unload() const;

 private:
  SharedLibrary() = default;

  void* handle_ = nullptr;
};

}  // namespace kiln
