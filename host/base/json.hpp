#pragma once

#include <nlohmann/json.hpp>

#include "base/os/files.hpp"

namespace kiln {

using Json = nlohmann::json;

/// Preserves the insertion order of keys, for output. Key lookup takes linear time.
using OrderedJson = nlohmann::ordered_json;

/// Parses `text`, which must contain one JSON object. Duplicate keys are rejected.
Json parse_json_object(std::string_view text);

/// Parses the file `path` with parse_json_object. Error messages are prefixed with the path.
Json read_json_object(const fs::path& path, size_t max_bytes = size_t{1} << 24);

/// Invalid UTF-8 is replaced with U+FFFD, so the result is always valid JSON. A negative `indent` gives a single line.
std::string serialize_json(const OrderedJson& json, int indent = 2);

/// Formats a value for an error message, truncated to 60 characters.
std::string format_json_value(const Json& json);

/// Returns the double with the same shortest decimal representation as `value`: 0.1, not 0.10000000149.
double to_shortest_double(float value);

}  // namespace kiln
