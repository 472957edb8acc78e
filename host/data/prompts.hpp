#pragma once

#include <string>
#include <vector>

namespace kiln {

/// Reads the file at `path`, or standard input if `path` is "-". Removes a byte-order mark and one trailing newline,
/// and normalizes line endings to LF.
std::string read_prompt(const std::string& path);

/// Like `read_prompt`, with one prompt per line. Skips blank lines, and throws if no prompt remains.
std::vector<std::string> read_prompt_lines(const std::string& path);

}  // namespace kiln
