// Resolves data paths and glob patterns to files, and detects each file's format.
#pragma once

#include "base/os/files.hpp"
#include "data/data_settings.hpp"

namespace kiln {

enum class MixedFormatPolicy { reject, allow };  // for shards and text files in the same directory

/// Expands file names, directories and glob patterns to a list of files. Throws if a pattern matches no file.
std::vector<fs::path> expand_paths(const std::vector<std::string>& patterns,
                                   MixedFormatPolicy mixed_format_policy = MixedFormatPolicy::reject);

/// Returns the files of `data_patterns` that `validation_patterns` does not match, or all of them if none would remain.
std::vector<std::string> select_training_files(const std::vector<std::string>& data_patterns,
                                               const std::vector<std::string>& validation_patterns);

/// Throws if `output_directory` is a subdirectory of a data directory and contains data files, because a resumed run
/// would skip them as run output.
void check_output_outside_data(const std::vector<std::string>& patterns, const fs::path& output_directory);

/// The prefix of an HTML file written by `kiln report`. It identifies such files so that they are not loaded as data.
constexpr std::string_view kReportSignature = "<!doctype html>\n<!-- kiln report -->";

bool is_report_file(const fs::path& file);

/// Returns "FILE" or "FILE and N more" for the files modified after `time`; empty if there are none.
std::string format_files_modified_after(fs::file_time_type time, const std::vector<std::string>& patterns);

/// Returns whether every file matched by `patterns` has the extension .bin, optionally with a compression suffix.
bool all_have_shard_extension(const std::vector<std::string>& patterns);

/// Number of leading bytes that `detect_file_kind` needs.
constexpr size_t kDetectionPrefixBytes = size_t{1} << 16;

enum class FileKind { text, json_lines, tokens };

/// Detects the format from `path` and `prefix`, the leading bytes of the decompressed content. Throws if unsupported.
FileKind detect_file_kind(const fs::path& path, std::string_view prefix, DataFormat format);

}  // namespace kiln
