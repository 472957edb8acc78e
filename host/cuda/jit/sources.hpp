#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/os/files.hpp"

namespace kiln::cuda {

struct Source {
  std::string path;    // relative to kernels_src/
  std::string origin;  // the path in compiler diagnostics: that of the override file, if there is one
  std::string text;
  bool overridden = false;

  bool operator==(const Source&) const = default;
};

/// Reads a UTF-8 source file and removes its byte-order mark and carriage returns.
std::string read_source(const fs::path& file);

/// The embedded kernel sources, with the files in the user's override directory taking precedence.
class KernelSources {
 public:
  /// Rejects an override file that nothing uses, that was exported with a different kernel argument layout, that
  /// includes a missing file, or that defines a kernel without a launch configuration.
  explicit KernelSources(const fs::path& override_directory);
  KernelSources() : KernelSources(fs::path()) {}

  /// Returns the file at `path`, followed by its transitive includes. Only these files are passed to the compiler.
  [[nodiscard]] std::vector<const Source*> find_includes(const std::string& path) const;

  /// Whether the file at `path`, or any of its transitive includes, is different or missing in `other`.
  [[nodiscard]] bool has_changes(const std::string& path, const KernelSources& other) const;

  /// Hashes the declarations in abi/. Comments and whitespace do not affect the result.
  [[nodiscard]] std::string compute_abi_hash() const;

  /// Returns a copy in which the file at `path` is added or replaced, with `text` as its contents.
  [[nodiscard]] KernelSources copy_with_file(const std::string& path, std::string text) const;

  /// Writes the file at `path` into `directory`. Appends a stamp line with the hashes of the argument layout and of the
  /// embedded version of the file.
  void export_file(const std::string& path, const fs::path& directory) const;

  [[nodiscard]] const std::map<std::string, Source>& get_files() const { return sources_; }
  [[nodiscard]] const fs::path& get_override_directory() const { return override_directory_; }

  /// Returns the files in the override directory that are not .cu, .cuh or .h files.
  [[nodiscard]] const std::vector<fs::path>& get_ignored_files() const { return ignored_files_; }

 private:
  void apply_override(const fs::path& file);
  void reject_unused_overrides(const std::vector<std::string>& embedded_paths) const;
  void reject_incompatible_overrides() const;

  fs::path override_directory_;
  std::map<std::string, Source> sources_;
  std::vector<fs::path> ignored_files_;
};

struct ExportResult {
  int written_count = 0;
  std::vector<fs::path> preserved_files;  // not overwritten or removed, because the user edited them
};

/// Writes the embedded sources into `directory`. Overwrites only files that are unmodified since they were exported,
/// and removes such files if kiln no longer has their paths.
ExportResult export_sources(const fs::path& directory);

}  // namespace kiln::cuda
