#include "cuda/jit/sources.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <optional>
#include <set>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"

namespace kiln::cuda {
namespace {

constexpr std::string_view kStampPrefix = "// Exported by kiln; keep this line. layout=";
constexpr size_t kHashLength = 8;
constexpr std::string_view kRenameHint = "for files from an earlier kiln version, see the rename table in CHANGELOG.md";

std::string compute_short_hash(std::string_view text) { return compute_hash(text).substr(0, kHashLength); }

/// Splits C++ source into words, quoted literals and single characters. Omits comments and whitespace.
std::vector<std::string_view> split_tokens(std::string_view text) {
  const auto is_word_character = [](unsigned char character) { return std::isalnum(character) || character == '_'; };
  std::vector<std::string_view> tokens;
  while (!text.empty()) {
    size_t length = 1;
    if (text.starts_with("//")) {
      length = text.find('\n');
    } else if (text.starts_with("/*")) {
      length = std::min(text.find("*/", 2), text.size()) + 2;
    } else if (!std::isspace(static_cast<unsigned char>(text[0]))) {
      if (text[0] == '"' || text[0] == '\'') {
        while (length < text.size() && text[length] != text[0] && text[length] != '\n')
          length += text[length] == '\\' ? 2 : 1;
        ++length;
      } else if (is_word_character(text[0])) {
        length = std::find_if_not(text.begin(), text.end(), is_word_character) - text.begin();
      }
      tokens.push_back(text.substr(0, length));
    }
    text.remove_prefix(std::min(length, text.size()));
  }
  return tokens;
}

bool contains_token(const Source& source, std::string_view token) {
  const std::vector<std::string_view> tokens = split_tokens(source.text);
  return std::find(tokens.begin(), tokens.end(), token) != tokens.end();
}

/// Returns the relative paths in the `#include "..."` directives of `source`.
std::vector<std::string> parse_include_paths(const Source& source) {
  const std::vector<std::string_view> tokens = split_tokens(source.text);
  std::vector<std::string> paths;
  for (size_t i = 2; i < tokens.size(); ++i) {
    if (tokens[i - 2] == "#" && tokens[i - 1] == "include" && tokens[i].starts_with('"') &&
        !tokens[i].starts_with("\"/"))
      paths.emplace_back(tokens[i].substr(1, tokens[i].size() - 2));
  }
  return paths;
}

const std::string& get_embedded_abi_hash() {
  static const std::string hash = KernelSources().compute_abi_hash();
  return hash;
}

bool is_source_file(const fs::path& file) {
  return file.extension() == ".cu" || file.extension() == ".cuh" || file.extension() == ".h";
}

/// A file from the override directory, with its export stamp parsed and removed.
struct OverrideFile {
  std::string text;
  std::string abi_hash;  // empty if the file has no export stamp
  bool edited = true;

  explicit OverrideFile(const fs::path& file) : text(read_source(file)) {
    const size_t start = text.rfind(kStampPrefix);
    if (start == std::string::npos) return;
    const std::string stamp = text.substr(start, text.find('\n', start) - start);
    // If code follows the stamp, keep the stamp's newline so that line numbers do not change.
    const bool is_last_line = text.find_first_not_of('\n', start + stamp.size()) == std::string::npos;
    text.erase(start, is_last_line ? std::string::npos : stamp.size());
    abi_hash = stamp.substr(kStampPrefix.size(), kHashLength);
    edited = !stamp.ends_with(" original=" + compute_short_hash(text));
  }
};

/// Returns the relative paths of the directories that this or an earlier version of kiln exports files to.
std::set<fs::path> list_export_directories(const KernelSources& embedded) {
  std::set<fs::path> directories = {"cache", "decode", "embed",    "exchange", "fp8",   "hopper",
                                    "int8",  "lib",    "lib/sm90", "optim",    "shared"};
  for (const auto& entry : embedded.get_files()) directories.insert(fs::path(entry.first).parent_path());
  return directories;
}

/// Returns nullopt if `file` has no export stamp or cannot be read as a source file.
std::optional<OverrideFile> read_exported_file(const fs::path& file) {
  try {
    OverrideFile override_file(file);
    return override_file.abi_hash.empty() ? std::nullopt : std::optional(std::move(override_file));
  } catch (const Error&) {
    return std::nullopt;
  }
}

/// Removes the unedited exported files whose paths are not in `embedded`, and the directories that become empty.
/// Appends the edited ones to `preserved_files`.
void remove_stale_files(const fs::path& directory, const KernelSources& embedded,
                        std::vector<fs::path>& preserved_files) {
  const std::set<fs::path> export_directories = list_export_directories(embedded);
  std::vector<fs::path> stale_paths;
  for (const fs::path& file : list_files_recursively(directory)) {
    const fs::path path = file.lexically_relative(directory);
    // Other directories may hold a backup, another export, or copies that an edited kernel includes.
    if (!export_directories.contains(path.parent_path())) continue;
    if (!is_source_file(path) || embedded.get_files().contains(path)) continue;
    const bool is_behind_symlink = fs::canonical(file) != fs::canonical(directory) / path;
    const std::optional<OverrideFile> exported_file = is_behind_symlink ? std::nullopt : read_exported_file(file);
    if (!exported_file) continue;
    if (exported_file->edited) {
      preserved_files.push_back(file);
    } else {
      stale_paths.push_back(path);
    }
  }
  for (fs::path path : stale_paths) {
    do {
      fs::remove(directory / path);
      path = path.parent_path();
    } while (!path.empty() && fs::is_empty(directory / path));
  }
}

}  // namespace

std::string read_source(const fs::path& file) {
  std::string text(remove_byte_order_mark(read_file(file, size_t{1} << 24)));
  with_error_context(file.string(), [&] { reject_utf16(text); });
  std::erase(text, '\r');
  return text;
}

KernelSources::KernelSources(const fs::path& override_directory) : override_directory_(override_directory) {
  std::vector<std::string> embedded_paths;
  for (const Resource& resource : get_embedded_kernels()) {
    const std::string& path = embedded_paths.emplace_back(resource.path);
    sources_[path] = {path, "kernels_src/" + path, std::string(resource.text)};
  }
  if (override_directory.empty()) return;
  if (!fs::is_directory(override_directory)) {
    throw_invalid_input("the kernel directory {0} does not exist; create it with `kiln kernels export {0}`",
                        override_directory.string());
  }
  for (const fs::path& file : list_files_recursively(override_directory)) {
    if (is_source_file(file)) {
      apply_override(file);
    } else {
      ignored_files_.push_back(file);
    }
  }
  reject_unused_overrides(embedded_paths);
  reject_incompatible_overrides();
}

void KernelSources::apply_override(const fs::path& file) {
  const std::string path = file.lexically_relative(override_directory_);
  OverrideFile override_file(file);
  Source& source = sources_[path];
  const bool overridden = source.path.empty() || override_file.text != source.text;
  if (overridden && !override_file.abi_hash.empty() && override_file.abi_hash != get_embedded_abi_hash()) {
    throw_invalid_input(
        "{} was exported by a kiln version with a different kernel argument layout; {} ({})", file.string(),
        override_file.edited ? "export to a new directory and reapply your changes"
                             : fmt::format("update it with `kiln kernels export {}`", override_directory_.string()),
        kRenameHint);
  }
  if (overridden && path.starts_with("abi/") && split_tokens(override_file.text) != split_tokens(source.text)) {
    throw_invalid_input(
        "{} was modified, but its structs are compiled into the executable; delete the file or rebuild kiln ({})",
        file.string(), kRenameHint);
  }
  source = {path, file, std::move(override_file.text), overridden};
}

void KernelSources::reject_unused_overrides(const std::vector<std::string>& embedded_paths) const {
  if (sources_.size() == embedded_paths.size()) return;
  std::set<const Source*> used;
  for (const std::string& path : embedded_paths) {
    for (const Source* file : find_includes(path)) used.insert(file);
  }
  for (const auto& [path, source] : sources_) {
    if (!used.contains(&source) && !path.starts_with("examples/")) {
      throw_invalid_input("{} does not override a kernel source and is not included by one ({}); {}", source.origin,
                          kRenameHint, format_suggestion(path, embedded_paths));
    }
  }
}

void KernelSources::reject_incompatible_overrides() const {
  for (const auto& [path, source] : sources_) {
    if (!source.overridden || path.starts_with("examples/")) continue;
    for (const std::string& include_path : parse_include_paths(source)) {
      if (!sources_.contains(include_path))
        throw_invalid_input("{} includes {}, which does not exist ({})", source.origin, include_path, kRenameHint);
    }
    if (!path.ends_with(".cu") || !contains_token(source, "__global__")) continue;
    const std::vector<const Source*> files = find_includes(path);
    if (std::none_of(files.begin(), files.end(),
                     [](const Source* file) { return contains_token(*file, "launch_config"); }))
      throw_invalid_input("{} defines a kernel but not its `launch_config` ({})", source.origin, kRenameHint);
  }
}

std::string KernelSources::compute_abi_hash() const {
  std::string tokens;
  for (const auto& [path, source] : sources_) {
    if (path.starts_with("abi/")) tokens += fmt::format("{}\n", fmt::join(split_tokens(source.text), " "));
  }
  return compute_short_hash(tokens);
}

std::vector<const Source*> KernelSources::find_includes(const std::string& path) const {
  std::vector<const Source*> files{&sources_.at(path)};
  for (size_t index = 0; index < files.size(); ++index) {
    // Treat any occurrence of a header's path as an include. Extra headers are harmless, and no #include is missed.
    for (const auto& [candidate_path, source] : sources_) {
      const bool is_referenced =
          !candidate_path.ends_with(".cu") && files[index]->text.find(candidate_path) != std::string::npos;
      if (is_referenced && std::count(files.begin(), files.end(), &source) == 0) files.push_back(&source);
    }
  }
  return files;
}

bool KernelSources::has_changes(const std::string& path, const KernelSources& other) const {
  const std::vector<const Source*> files = find_includes(path);
  return std::any_of(files.begin(), files.end(), [&](const Source* file) {
    const auto other_entry = other.sources_.find(file->path);
    return other_entry == other.sources_.end() || other_entry->second.text != file->text;
  });
}

KernelSources KernelSources::copy_with_file(const std::string& path, std::string text) const {
  KernelSources changed = *this;
  Source& source = changed.sources_.try_emplace(path, Source{path, path}).first->second;
  source.text = std::move(text);
  source.overridden = true;
  return changed;
}

void KernelSources::export_file(const std::string& path, const fs::path& directory) const {
  const Source& source = sources_.at(path);
  const std::string original_hash = compute_short_hash(KernelSources().sources_[path].text);
  make_directories((directory / path).parent_path());
  write_file_atomically(directory / path,
                        fmt::format("{}{}{}{} original={}\n", source.text, source.text.ends_with('\n') ? "" : "\n",
                                    kStampPrefix, get_embedded_abi_hash(), original_hash));
}

ExportResult export_sources(const fs::path& directory) {
  const KernelSources embedded;
  ExportResult result;
  for (const auto& [path, source] : embedded.get_files()) {
    if (fs::exists(directory / path)) {
      if (const OverrideFile override_file(directory / path); override_file.edited) {
        if (override_file.text != source.text) result.preserved_files.push_back(directory / path);
        continue;
      }
    }
    embedded.export_file(path, directory);
    ++result.written_count;
  }
  remove_stale_files(directory, embedded, result.preserved_files);
  return result;
}

}  // namespace kiln::cuda
