#include "data/text/records.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/json.hpp"

namespace kiln {
namespace {

constexpr const char* kFormatHint =
    "JSON Lines requires one object per line; use --data-format text to read the file as plain text";

struct Field {
  std::string_view key;
  bool is_present = false;
  std::optional<std::string> value;  // set only if the JSON value is a string
};

/// A SAX handler that extracts three top-level fields. Building the full DOM would take much more time and memory.
class FieldReader {
 public:
  explicit FieldReader(const DataSettings& settings)
      : text{settings.text_field.empty() ? std::string_view("text") : settings.text_field},
        prompt{settings.prompt_field},
        completion{settings.completion_field} {}

  bool null() { return accept_value(); }
  bool boolean(bool /*value*/) { return accept_value(); }
  bool number_integer(Json::number_integer_t /*value*/) { return accept_value(); }
  bool number_unsigned(Json::number_unsigned_t /*value*/) { return accept_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) { return accept_value(); }
  bool binary(Json::binary_t& /*value*/) { return accept_value(); }
  bool start_object(size_t /*size*/) { return adjust_depth(1); }
  bool end_object() { return adjust_depth(-1); }
  bool end_array() { return adjust_depth(-1); }

  bool start_array(size_t /*size*/) {
    if (depth_ == 0)
      throw_invalid_input("expected a JSON object, got an array (convert it with `jq -c '.[]'`); {}", kFormatHint);
    return adjust_depth(1);
  }

  bool string(std::string& content) {
    if (depth_ == 1 && current_field_ != nullptr) current_field_->value = std::move(content);
    return accept_value();
  }

  bool key(const std::string& name) {
    constexpr size_t kMaxKeyListLength = 200;
    if (depth_ > 1) return true;
    if (key_list.size() < kMaxKeyListLength) key_list += (key_list.empty() ? "" : ", ") + format_json_value(name);
    current_field_ = nullptr;
    for (Field* const field : {&prompt, &completion, &text}) {
      if (field->key == name) current_field_ = field;
    }
    if (current_field_ != nullptr && std::exchange(current_field_->is_present, true))
      throw_invalid_input("duplicate key {}", format_json_value(name));
    return true;
  }

  static bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& error) {
    std::string_view cause = error.what();
    cause = cause.substr(0, std::min(cause.find("; last read"), size_t{300}));
    if (const size_t dash = cause.find(" - "); dash != std::string_view::npos) cause.remove_prefix(dash + 3);
    throw_invalid_input("invalid JSON at column {} ({}); {}", position, cause, kFormatHint);
  }

  Field text, prompt, completion;
  std::string key_list;

 private:
  [[nodiscard]] bool accept_value() const {
    if (depth_ == 0) throw_invalid_input("expected a JSON object; {}", kFormatHint);
    return true;
  }

  bool adjust_depth(int delta) {
    depth_ += delta;
    return true;
  }

  int depth_ = 0;
  Field* current_field_ = nullptr;
};

std::string extract_string(Field& field) {
  if (!field.value) throw_invalid_input("{} is not a string", format_json_value(field.key));
  return std::move(*field.value);
}

}  // namespace

Record parse_record(std::string_view line, const DataSettings& settings) {
  // The JSON parser treats a NUL byte as the end of input and would silently ignore the rest.
  if (const size_t nul_offset = line.find('\0'); nul_offset != std::string_view::npos)
    throw_invalid_input("NUL byte at column {}", nul_offset + 1);
  FieldReader fields(settings);
  Json::sax_parse(line, &fields);
  if (settings.text_field.empty() && fields.prompt.is_present && fields.completion.is_present) {
    return {extract_string(fields.prompt), extract_string(fields.completion)};
  }
  if (!fields.text.is_present) {
    throw_invalid_input(
        "missing key {}; the record has the keys [{}]; select one with --text-field, or two with --prompt-field and "
        "--completion-field",
        format_json_value(fields.text.key), fields.key_list);
  }
  return {.text = extract_string(fields.text)};
}

}  // namespace kiln
