// The option table of a command. It is the one declaration of each option: the command-line parser, --config files,
// saved runs, the consistency check between ranks and the CLI reference all read it.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "abi/common.h"
#include "base/error.hpp"
#include "base/os/files.hpp"

namespace kiln {

/// Option values as strings, keyed by option name without the leading dashes.
using OptionValues = std::map<std::string, std::vector<std::string>>;

/// The inclusive range of valid values for a numeric option.
struct NumberRange {
  double min, max;
};

constexpr NumberRange kPositiveRange{1, 1e12};
constexpr NumberRange kNonNegativeRange{0, 1e12};
constexpr NumberRange kSeedRange{0, 9e15};

struct Option {
  enum class Kind { flag, single_value, list };

  /// How a training run treats the option. Without flags, a specified value is saved and may change on resume.
  enum Flag : unsigned {
    transient = 1,           // not saved with the run
    saved_with_default = 2,  // its resolved value is saved even if it was not specified
    fixed_on_resume = 4,     // like saved_with_default, and a resumed run must have the same value
    path = 8,                // may be a path, relative to the directory in which the run was started
    device_specific = 16,    // not inherited by a run that resumes on another --device
    per_rank = 32,           // may differ between ranks
    training_length = 64,    // one of the alternative ways to specify the length of the run
  };

  std::string name;  // "--name", or the name of a positional argument
  std::string placeholder, help, section;
  Kind kind = Kind::single_value;
  std::function<void(const std::string&)> set_value;
  std::function<std::string()> format_value;  // required for saved_with_default and fixed_on_resume
  unsigned flags = 0;
  std::string parent_key, required_parent_value;

  [[nodiscard]] bool is_positional() const { return !name.starts_with("--"); }
  [[nodiscard]] std::string get_key() const { return is_positional() ? name : name.substr(2); }
  [[nodiscard]] bool has_any_flag(unsigned mask) const { return (flags & mask) != 0; }

  Option& add_flags(unsigned mask) {
    flags |= mask;
    return *this;
  }

  /// Declares that this option applies only if `parent` has the value `required_value`.
  Option& set_parent(const Option& parent, std::string required_value) {
    parent_key = parent.get_key();
    required_parent_value = std::move(required_value);
    return *this;
  }
};

/// Each add function binds an option to a variable, which must outlive the table.
class OptionTable {
 public:
  /// Sets the help heading for the options added after this call.
  void begin_section(std::string title = "Options") { section_ = std::move(title); }

  /// A `name` without leading dashes declares a positional argument, which needs no `placeholder`.
  Option& add_text(const std::string& name, const std::string& placeholder, const std::string& help,
                   std::function<void(const std::string&)> setter);
  Option& add_text(const std::string& name, const std::string& placeholder, const std::string& help,
                   std::string& value);
  Option& add_path(const std::string& name, const std::string& placeholder, const std::string& help, fs::path& value);
  Option& add_list(const std::string& name, const std::string& placeholder, const std::string& help,
                   std::vector<std::string>& values);
  Option& add_flag(const std::string& name, const std::string& help, bool& value);

  /// `choices` names the enumerators of `Enum`, in order.
  template <class Enum>
  Option& add_choice(const std::string& name, const std::string& help, const std::vector<std::string>& choices,
                     Enum& value) {
    Option& option = add_text(name, "WORD", help, [name, choices, &value](const std::string& argument) {
      value = static_cast<Enum>(parse_choice(name, argument, choices));
    });
    option.format_value = [choices, &value] { return choices[static_cast<size_t>(value)]; };
    return option;
  }

  template <class T>
  Option& add_number(const std::string& name, NumberRange range, const std::string& help, T& value) {
    const bool show_default = value >= range.min && value != 0;
    return bind_number<T>(name, range, show_default ? fmt::format("{} (default: {})", help, value) : help, value);
  }

  template <class T>
  Option& add_number(const std::string& name, NumberRange range, const std::string& help, std::optional<T>& value) {
    return bind_number<T>(name, range, help, value);
  }

  [[nodiscard]] const std::list<Option>& get_options() const { return options_; }

  /// Returns the non-positional option named `--key`, or null.
  [[nodiscard]] const Option* find_option(const std::string& key) const;

  /// Parses `value` into the option's variable, and records it as specified.
  void apply_value(const Option& option, const std::string& value);

  /// Applies each entry of `values` that is not overridden by an option already specified.
  void apply_defaults(const OptionValues& values);

  /// Returns the values applied so far, from any source.
  [[nodiscard]] const OptionValues& get_specified_values() const { return specified_values_; }

  /// Returns the current values of the options with one of the flags in `mask`, except those whose parent option has
  /// another value than they require.
  [[nodiscard]] OptionValues format_values(unsigned mask) const;

  /// Removes the options with one of the flags in `mask` from `values`.
  void erase_flagged(OptionValues& values, unsigned mask) const;

 private:
  template <class T, class Target>
  Option& bind_number(const std::string& name, NumberRange range, const std::string& help, Target& value) {
    Option& option =
        add_text(name, std::is_integral_v<T> ? "N" : "X", help, [name, range, &value](const std::string& argument) {
          value = static_cast<T>(parse_number(name, argument, range, std::is_integral_v<T>));
        });
    option.format_value = [&value] { return fmt::format("{}", std::optional<T>(value).value()); };
    return option;
  }

  static double parse_number(const std::string& name, const std::string& argument, NumberRange range, bool is_integer);
  static size_t parse_choice(const std::string& name, const std::string& argument,
                             const std::vector<std::string>& choices);
  [[nodiscard]] const Option& get_option(const std::string& key) const;
  [[nodiscard]] bool is_overridden(const Option& option) const;

  std::list<Option> options_;
  std::string section_ = "Options";
  OptionValues specified_values_;
};

}  // namespace kiln
