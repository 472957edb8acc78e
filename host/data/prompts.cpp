#include "data/prompts.hpp"

#include "base/error.hpp"
#include "base/os/files.hpp"
#include "base/text.hpp"

namespace kiln {

std::string read_prompt(const std::string& path) {
  constexpr size_t kMaxFileBytes = size_t{64} << 20;
  const std::string contents = read_file(path == "-" ? "/dev/stdin" : path, kMaxFileBytes);
  const std::string_view bytes = remove_byte_order_mark(contents);
  with_error_context(path, [&] { reject_utf16(bytes); });
  std::string text;
  for (std::string_view remaining = bytes; !remaining.empty(); text += '\n') text += consume_line(remaining);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::vector<std::string> read_prompt_lines(const std::string& path) {
  std::vector<std::string> lines = split_string(read_prompt(path), '\n');
  std::erase_if(lines, is_blank);
  if (lines.empty()) throw_invalid_input("{} contains no prompts; expected one prompt per line", path);
  return lines;
}

}  // namespace kiln
