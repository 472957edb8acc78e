#include "base/text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/error.hpp"

namespace kiln {
namespace {

/// Counts insertions, deletions, substitutions and swaps of adjacent characters. Ignores case, and treats _ as -.
size_t compute_edit_distance(std::string_view a, std::string_view b) {
  const auto normalize = [](unsigned char character) { return character == '_' ? '-' : std::tolower(character); };
  const auto is_match = [&](size_t i, size_t j) { return normalize(a[i - 1]) == normalize(b[j - 1]); };
  std::array<std::vector<size_t>, 3> rows;  // rows i, i - 1 and i - 2 of the distance matrix
  rows.fill(std::vector<size_t>(b.size() + 1));
  std::iota(rows[0].begin(), rows[0].end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    std::rotate(rows.begin(), rows.end() - 1, rows.end());
    rows[0][0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      rows[0][j] = std::min({rows[1][j] + 1, rows[0][j - 1] + 1, rows[1][j - 1] + (is_match(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && is_match(i, j - 1) && is_match(i - 1, j))
        rows[0][j] = std::min(rows[0][j], rows[2][j - 2] + 1);
    }
  }
  return rows[0].back();
}

}  // namespace

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  auto value = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; value >= 1024; value /= 1024) prefixes.remove_prefix(1);
  return fmt::format("{:.2f} {}iB", value, prefixes.front());
}

std::string format_count(long count) { return fmt::format("{}", fmt::group_digits(count)); }

std::string pluralize(long count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string format_duration(double seconds) {
  const long total_seconds = std::lround(seconds);
  if (total_seconds < 60) return fmt::format("{} s", total_seconds);
  if (total_seconds < 3600) return fmt::format("{} min {:02} s", total_seconds / 60, total_seconds % 60);
  if (total_seconds < 86400) return fmt::format("{} h {:02} min", total_seconds / 3600, total_seconds / 60 % 60);
  return fmt::format("{} d {} h", total_seconds / 86400, total_seconds / 3600 % 24);
}

const std::string* find_similar_word(std::string_view word, const std::vector<std::string>& candidates,
                                     size_t max_distance) {
  const auto nearest = std::min_element(candidates.begin(), candidates.end(), [&](const auto& a, const auto& b) {
    return compute_edit_distance(word, a) < compute_edit_distance(word, b);
  });
  return nearest != candidates.end() && compute_edit_distance(word, *nearest) <= max_distance ? &*nearest : nullptr;
}

std::string format_suggestion(std::string_view word, const std::vector<std::string>& candidates) {
  // A typo changes about one character in four. The leading dashes of an option do not count toward the length.
  const size_t word_length = word.size() - std::min(word.find_first_not_of('-'), word.size());
  const std::string* const similar_word =
      find_similar_word(word, candidates, std::max<size_t>((word_length + 1) / 4, 1));
  if (similar_word != nullptr) return fmt::format("did you mean {}?", *similar_word);
  return fmt::format("use one of {}", fmt::join(candidates, ", "));
}

std::vector<std::string> split_string(std::string_view text, char separator) {
  std::vector<std::string> fields;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    fields.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return fields;
}

std::string_view consume_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
  text.remove_prefix(line.size());
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<size_t>(text.size(), 1));
  return line;
}

std::string_view trim_whitespace(std::string_view text) {
  constexpr std::string_view kWhitespace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kWhitespace), text.size()));
  return text.substr(0, text.find_last_not_of(kWhitespace) + 1);
}

std::string_view remove_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0);
}

void reject_utf16(std::string_view text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff"))
    throw_invalid_input("the encoding is UTF-16; convert the file to UTF-8");
}

}  // namespace kiln
