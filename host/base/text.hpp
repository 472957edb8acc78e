#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

/// Formats with a binary prefix, for example "1.50 GiB".
std::string format_bytes(size_t bytes);

/// Formats with thousands separators, for example "124,439,808".
std::string format_count(long count);

/// Formats `count` followed by the singular or plural of `noun`, for example "1 token" or "1,024 tokens".
std::string pluralize(long count, std::string_view noun);

/// Formats in up to two units, for example "42 s", "3 min 05 s", "2 h 10 min" or "3 d 4 h".
std::string format_duration(double seconds);

/// Returns the candidate nearest to `word`, or null if its edit distance exceeds `max_distance`.
const std::string* find_similar_word(std::string_view word, const std::vector<std::string>& candidates,
                                     size_t max_distance);

/// Returns "did you mean X?" if a candidate is within a small edit distance of `word`, or else lists `candidates`.
std::string format_suggestion(std::string_view word, const std::vector<std::string>& candidates);

std::vector<std::string> split_string(std::string_view text, char separator);

/// Removes the first line from `text` and returns it without its terminator (LF, CR LF or CR).
std::string_view consume_line(std::string_view& text);

/// Removes leading and trailing spaces, tabs, CR and LF.
std::string_view trim_whitespace(std::string_view text);

inline bool is_blank(std::string_view text) { return trim_whitespace(text).empty(); }

std::string_view remove_byte_order_mark(std::string_view text);

/// Throws if `text` starts with a UTF-16 byte-order mark, as written by some Windows programs.
void reject_utf16(std::string_view text);

}  // namespace kiln
