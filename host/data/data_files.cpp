#include "data/data_files.hpp"

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.hpp"
#include "base/text.hpp"
#include "checkpoint/run_directory.hpp"
#include "data/shard.hpp"

namespace kiln {
namespace {

/// Returns the lowercase extension, ignoring a trailing .gz, .zst or .zstd.
std::string get_content_extension(const fs::path& path) {
  std::string extension = path.extension();
  for (char& c : extension) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return extension == ".gz" || extension == ".zst" || extension == ".zstd" ? get_content_extension(path.stem())
                                                                           : extension;
}

bool has_shard_extension(const fs::path& path) { return get_content_extension(path) == ".bin"; }

/// Returns whether `file` is a known non-text type (media, binary document, archive, object file) or a kiln report.
bool is_ignored_file(const fs::path& file) {
  static const std::vector<std::string> ignored_extensions = split_string(
      ".png .jpg .jpeg .gif .webp .heic .ico .mp3 .mp4 .mov .wav .pdf .doc .docx .xls .xlsx .ppt .pptx .odt .epub .zip "
      ".db .pyc .o .so",
      ' ');
  const std::string extension = get_content_extension(file);
  return extension == ".html" ? is_report_file(file) : std::ranges::count(ignored_extensions, extension) > 0;
}

/// Lists `directory` recursively, skipping ignored files and kiln run output, which are appended to `skipped_paths`.
std::vector<fs::path> list_directory_data_files(const fs::path& directory, std::vector<fs::path>& skipped_paths) {
  std::vector<fs::path> files = list_files_recursively(directory);
  std::set<fs::path> run_entries;
  for (const fs::path& file : files) {
    if (file.filename() != kRunFileName || !is_run_state_file(file)) continue;
    const fs::path run_directory = file.parent_path();
    const bool is_data_root = fs::equivalent(run_directory, directory);
    skipped_paths.push_back(is_data_root ? file : run_directory / "");
    for (const fs::path& entry : fs::directory_iterator(run_directory)) {
      if (!is_data_root || is_run_entry_name(entry.filename())) run_entries.insert(entry);
    }
  }
  std::erase_if(files, [&](const fs::path& file) {
    for (fs::path ancestor = file; ancestor.has_relative_path(); ancestor = ancestor.parent_path()) {
      if (run_entries.contains(ancestor)) return true;
    }
    if (!is_ignored_file(file)) return false;
    skipped_paths.push_back(file);
    return true;
  });
  return files;
}

bool is_run_output(const fs::path& path) {
  if (!path.has_relative_path()) return false;
  const fs::path parent = path.parent_path();
  return (is_run_entry_name(path.filename()) && is_run_state_file(parent / kRunFileName)) || is_run_output(parent);
}

/// Expands a glob pattern with the same skip rules as for a directory. An explicitly named file is never skipped.
std::vector<fs::path> match_pattern(const std::string& pattern, std::vector<fs::path>& skipped_paths) {
  if (fs::exists(pattern)) return {pattern};
  std::vector<fs::path> matches;
  for (const fs::path& match : expand_glob(pattern)) {
    (is_run_output(match) || (fs::is_regular_file(match) && is_ignored_file(match)) ? skipped_paths : matches)
        .push_back(match);
  }
  return matches;
}

void check_no_mixed_formats(const std::string& directory, const std::vector<fs::path>& files) {
  const auto shard = std::ranges::find_if(files, has_shard_extension);
  const auto text = std::ranges::find_if_not(files, has_shard_extension);
  if (shard == files.end() || text == files.end()) return;
  throw_invalid_input(
      "{} contains both token shards ({}) and text ({}), which may be duplicate data; specify the files or a glob "
      "pattern",
      directory, shard->filename().string(), text->filename().string());
}

std::vector<fs::path> collect_data_files(const std::string& pattern, MixedFormatPolicy mixed_format_policy,
                                         std::vector<fs::path>& skipped_paths) {
  std::vector<fs::path> files;
  try {
    for (const fs::path& match : match_pattern(pattern, skipped_paths)) {
      const std::vector<fs::path> matched_files =
          fs::is_directory(match) ? list_directory_data_files(match, skipped_paths) : std::vector{match};
      if (mixed_format_policy == MixedFormatPolicy::reject) check_no_mixed_formats(match, matched_files);
      files.insert(files.end(), matched_files.begin(), matched_files.end());
    }
  } catch (const fs::filesystem_error& error) {
    // The error has no path when a subdirectory cannot be opened.
    throw_invalid_input("cannot read {}: {}",
                        error.path1().empty() ? "the contents of " + pattern : error.path1().string(),
                        error.code().message());
  }
  return files;
}

/// Lists files without logging skipped paths or rejecting mixed formats; `expand_paths` does both at load time.
std::vector<fs::path> list_data_files(const std::string& pattern) {
  std::vector<fs::path> skipped_paths;
  return collect_data_files(pattern, MixedFormatPolicy::allow, skipped_paths);
}

std::string format_file_list(const auto& files) {
  return std::string(files.front()) + (files.size() > 1 ? fmt::format(" and {} more", files.size() - 1) : "");
}

}  // namespace

bool is_report_file(const fs::path& file) { return MappedFile(file).get_bytes().starts_with(kReportSignature); }

std::vector<fs::path> expand_paths(const std::vector<std::string>& patterns, MixedFormatPolicy mixed_format_policy) {
  std::vector<fs::path> files;
  for (const std::string& pattern : patterns) {
    std::vector<fs::path> skipped_paths;
    const std::vector<fs::path> matched_files = collect_data_files(pattern, mixed_format_policy, skipped_paths);
    if (!skipped_paths.empty()) log_info("skipping non-text files: {}", format_file_list(skipped_paths));
    if (matched_files.empty())
      throw_invalid_input("{} matches no file; specify files, a directory or a glob pattern", pattern);
    files.insert(files.end(), matched_files.begin(), matched_files.end());
  }
  return files;
}

std::vector<std::string> select_training_files(const std::vector<std::string>& data_patterns,
                                               const std::vector<std::string>& validation_patterns) {
  if (validation_patterns.empty()) return data_patterns;
  const auto canonicalize = [](const fs::path& file) { return fs::is_regular_file(file) ? fs::canonical(file) : file; };
  std::set<fs::path> validation_files;
  for (const std::string& pattern : validation_patterns) {
    for (const fs::path& file : list_data_files(pattern)) validation_files.insert(canonicalize(file));
  }
  std::vector<std::string> training_files, overlapping_files;
  for (const fs::path& file : expand_paths(data_patterns))
    (validation_files.contains(canonicalize(file)) ? overlapping_files : training_files).push_back(file);
  if (training_files.empty()) {
    log_info("warning: --val includes all of --data, so the validation loss is computed on training data");
    return overlapping_files;
  }
  if (!overlapping_files.empty())
    log_info("excluding --val files from the training data: {}", format_file_list(overlapping_files));
  return training_files;
}

void check_output_outside_data(const std::vector<std::string>& patterns, const fs::path& output_directory) {
  if (!fs::is_directory(output_directory)) return;
  std::vector<fs::path> skipped_paths;
  for (const std::string& pattern : patterns) {
    for (const fs::path& directory : match_pattern(pattern, skipped_paths)) {
      if (!fs::is_directory(directory)) continue;
      for (const fs::path& file : list_data_files(directory)) {
        for (fs::path ancestor = file.parent_path(); !fs::equivalent(ancestor, directory);
             ancestor = ancestor.parent_path()) {
          if (!fs::equivalent(ancestor, output_directory)) continue;
          throw_invalid_input(
              "--out {} contains the data file {}, which a resumed run would skip; move the file, or change --out",
              output_directory.string(), file.string());
        }
      }
    }
  }
}

std::string format_files_modified_after(fs::file_time_type time, const std::vector<std::string>& patterns) {
  std::vector<fs::path> modified_files;
  for (const std::string& pattern : patterns) {
    for (const fs::path& file : list_data_files(pattern)) {
      if (fs::last_write_time(file) > time) modified_files.push_back(file);
    }
  }
  return modified_files.empty() ? "" : format_file_list(modified_files);
}

bool all_have_shard_extension(const std::vector<std::string>& patterns) {
  return std::ranges::all_of(patterns, [](const std::string& pattern) {
    return std::ranges::all_of(list_data_files(pattern), has_shard_extension);
  });
}

FileKind detect_file_kind(const fs::path& path, std::string_view prefix, DataFormat format) {
  if (format == DataFormat::ids16 || format == DataFormat::ids32 || has_shard_header(prefix)) return FileKind::tokens;
  if (format == DataFormat::text) return FileKind::text;
  if (format == DataFormat::automatic && has_shard_extension(path)) return FileKind::tokens;
  reject_utf16(prefix);
  const std::string extension = get_content_extension(path);
  if (format == DataFormat::json_lines || extension == ".jsonl" || extension == ".ndjson" || extension == ".json") {
    return FileKind::json_lines;
  }
  // A pipe has no extension, so detect JSON Lines from the content.
  if (extension.empty() && remove_byte_order_mark(prefix).starts_with("{\"")) return FileKind::json_lines;
  // A NUL byte indicates a binary file. A .txt file may have up to 1/8 NUL bytes, which still rejects UTF-16.
  const std::string_view sample = prefix.substr(0, 4096);
  if (std::count(sample.begin(), sample.end(), '\0') > (extension == ".txt" ? std::ssize(sample) / 8 : 0)) {
    throw_invalid_input(
        "neither UTF-8 text nor token ids; exclude the file, or specify --data-format text, u16 or u32");
  }
  return FileKind::text;
}

}  // namespace kiln
