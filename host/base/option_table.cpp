#include "base/option_table.hpp"

#include <algorithm>
#include <cmath>

#include "base/json.hpp"
#include "base/text.hpp"

namespace kiln {
namespace {

/// Rejects an empty value, as an unset shell variable produces. Using the default instead could resume the wrong run.
const std::string& require_non_empty(const std::string& name, const std::string& argument) {
  if (argument.empty()) throw_invalid_input("{} is empty; specify a value", name);
  return argument;
}

}  // namespace

Option& OptionTable::add_text(const std::string& name, const std::string& placeholder, const std::string& help,
                              std::function<void(const std::string&)> setter) {
  return options_.emplace_back(Option{
      .name = name, .placeholder = placeholder, .help = help, .section = section_, .set_value = std::move(setter)});
}

Option& OptionTable::add_text(const std::string& name, const std::string& placeholder, const std::string& help,
                              std::string& value) {
  Option& option = add_text(name, placeholder, value.empty() ? help : fmt::format("{} (default: {})", help, value),
                            [&value](const std::string& argument) { value = argument; });
  option.format_value = [&value] { return value; };
  return option;
}

Option& OptionTable::add_path(const std::string& name, const std::string& placeholder, const std::string& help,
                              fs::path& value) {
  return add_text(name, placeholder, help,
                  [name, &value](const std::string& argument) { value = require_non_empty(name, argument); });
}

Option& OptionTable::add_list(const std::string& name, const std::string& placeholder, const std::string& help,
                              std::vector<std::string>& values) {
  Option& option = add_text(name, placeholder, help, [name, &values](const std::string& argument) {
    values.push_back(require_non_empty(name, argument));
  });
  option.kind = Option::Kind::list;
  return option;
}

Option& OptionTable::add_flag(const std::string& name, const std::string& help, bool& value) {
  Option& option = add_text(name, "", help, [name, &value](const std::string& argument) {
    if (argument != "true" && argument != "false") throw_invalid_input("{} is {}; use true or false", name, argument);
    value = argument == "true";
  });
  option.kind = Option::Kind::flag;
  return option;
}

double OptionTable::parse_number(const std::string& name, const std::string& argument, NumberRange range,
                                 bool is_integer) {
  char* end = nullptr;
  const double value = std::strtod(argument.c_str(), &end);
  const bool is_valid = !argument.empty() && *end == '\0' && value >= range.min && value <= range.max;
  if (!is_valid || (is_integer && value != std::floor(value))) {
    throw_invalid_input("{} is {}; expected {} from {} to {:.10g}", name, format_json_value(argument),
                        is_integer ? "an integer" : "a number", range.min, range.max);
  }
  return value;
}

size_t OptionTable::parse_choice(const std::string& name, const std::string& argument,
                                 const std::vector<std::string>& choices) {
  const auto match = std::find(choices.begin(), choices.end(), argument);
  if (match == choices.end()) throw_invalid_input("{} is {}; {}", name, argument, format_suggestion(argument, choices));
  return match - choices.begin();
}

const Option* OptionTable::find_option(const std::string& key) const {
  const auto it = std::find_if(options_.begin(), options_.end(),
                               [name = "--" + key](const Option& option) { return option.name == name; });
  return it == options_.end() ? nullptr : &*it;
}

const Option& OptionTable::get_option(const std::string& key) const {
  const Option* const option = find_option(key);
  if (option == nullptr) throw_invalid_input("unknown key {}", format_json_value(key));
  return *option;
}

void OptionTable::apply_value(const Option& option, const std::string& value) {
  option.set_value(value);
  std::vector<std::string>& values = specified_values_[option.get_key()];
  if (option.kind != Option::Kind::list) values.clear();
  values.push_back(value);
}

bool OptionTable::is_overridden(const Option& option) const {
  const bool has_specified_alternative = std::any_of(options_.begin(), options_.end(), [&](const Option& other) {
    const bool is_same_setting = &other == &option || other.has_any_flag(option.flags & Option::training_length);
    return is_same_setting && specified_values_.contains(other.get_key());
  });
  const auto parent = specified_values_.find(option.parent_key);
  return has_specified_alternative ||
         (parent != specified_values_.end() && parent->second.back() != option.required_parent_value);
}

void OptionTable::apply_defaults(const OptionValues& values) {
  OptionValues pending_values = values;
  std::erase_if(pending_values, [&](const auto& entry) { return is_overridden(get_option(entry.first)); });
  for (const auto& [key, option_values] : pending_values) {
    for (const std::string& value : option_values) apply_value(get_option(key), value);
  }
}

OptionValues OptionTable::format_values(unsigned mask) const {
  OptionValues values;
  for (const Option& option : options_) {
    if (!option.has_any_flag(mask)) continue;
    if (option.parent_key.empty() || get_option(option.parent_key).format_value() == option.required_parent_value) {
      values[option.get_key()] = {option.format_value()};
    }
  }
  return values;
}

void OptionTable::erase_flagged(OptionValues& values, unsigned mask) const {
  for (const Option& option : options_) {
    if (option.has_any_flag(mask)) values.erase(option.get_key());
  }
}

}  // namespace kiln
