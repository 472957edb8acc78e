#include "base/json.hpp"

#include <set>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

constexpr size_t kMaxNestingDepth = 64;

/// SAX validation pass. Rejects duplicate keys and nesting deeper than kMaxNestingDepth, which the parser would accept.
class JsonValidator : public nlohmann::json_sax<Json> {
 public:
  explicit JsonValidator(std::string_view text) : is_single_line_(text.find('\n') == std::string_view::npos) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return true; }
  bool string(string_t& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }
  bool start_array(size_t /*size*/) override { return push_scope(); }
  bool start_object(size_t /*size*/) override { return push_scope(); }
  bool end_array() override { return pop_scope(); }
  bool end_object() override { return pop_scope(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second)
      throw_invalid_input("duplicate key {}; remove one occurrence", format_json_value(Json(name)));
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) override {
    std::string message = error.what();
    // For single-line input, omit the line number: only the caller knows the line's number in its file.
    constexpr std::string_view kFirstLinePrefix = "line 1, ";
    if (const size_t offset = message.find(kFirstLinePrefix); is_single_line_ && offset != std::string::npos) {
      message.erase(offset, kFirstLinePrefix.size());
    }
    throw_invalid_input("not valid JSON: {}", message.substr(message.find("] ") + 2, 300));
  }

 private:
  bool push_scope() {
    if (keys_.size() == kMaxNestingDepth)
      throw_invalid_input("JSON is nested more than {} levels deep", kMaxNestingDepth);
    keys_.emplace_back();
    return true;
  }

  bool pop_scope() {
    keys_.pop_back();
    return true;
  }

  bool is_single_line_;
  std::vector<std::set<std::string>> keys_;
};

}  // namespace

Json parse_json_object(std::string_view text) {
  reject_utf16(text);
  JsonValidator validator(text);
  Json::sax_parse(text, &validator, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  if (!json.is_object()) throw_invalid_input("expected a JSON object in braces, not {}", format_json_value(json));
  return json;
}

Json read_json_object(const fs::path& path, size_t max_bytes) {
  const std::string text = read_file(path, max_bytes);
  return with_error_context(path.string(), [&] { return parse_json_object(text); });
}

std::string serialize_json(const OrderedJson& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string format_json_value(const Json& json) {
  constexpr size_t kMaxLength = 60;
  const std::string text = json.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() > kMaxLength ? fmt::format("{}...", text.substr(0, kMaxLength)) : text;
}

double to_shortest_double(float value) { return std::strtod(fmt::format("{}", value).c_str(), nullptr); }

}  // namespace kiln
