#include "cli/command.hpp"

#include <fmt/ranges.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <span>

#include "base/json.hpp"
#include "base/text.hpp"
#include "cli/option_equivalents.hpp"
#include "cli/reference.hpp"

namespace kiln::cli {
namespace {

/// Splits `--name=` into `--name` and "". Otherwise CLI11 would consume the next argument as the value.
std::vector<std::string> split_empty_values(std::span<const char* const> arguments) {
  std::vector<std::string> result;
  for (const std::string_view argument : arguments) {
    const bool has_empty_value =
        argument.starts_with("--") && argument.find_first_of("= ") == argument.size() - 1 && argument.back() == '=';
    result.emplace_back(argument.substr(0, argument.size() - has_empty_value));
    if (has_empty_value) result.emplace_back();
  }
  return result;
}

}  // namespace

Command::Command(std::string name, std::string description, std::string examples)
    : name_(std::move(name)), description_(std::move(description)), examples_(std::move(examples)) {}

Command& Command::add_subcommand(const std::string& name, const std::string& description, const std::string& examples) {
  Command& subcommand = subcommands_.emplace_back(name, description, examples);
  subcommand.parent_name_ = get_full_name();
  return subcommand;
}

void Command::add_config_option() {
  begin_section();
  add_path("--config", "RUN.json", "Read options from a JSON file; command-line options take precedence", config_path_)
      .add_flags(Option::transient);
}

void Command::configure_parser(CLI::App& app) const {
  const std::vector<std::string> example_lines = split_string(examples_, '\n');
  app.footer(fmt::format("Example{}:\n  {}", example_lines.size() > 1 ? "s" : "", fmt::join(example_lines, "\n  ")));
  for (const Option& option : get_options()) {
    if (option.kind == Option::Kind::flag) {
      app.add_flag(option.name, option.help)->group(option.section);
      continue;
    }
    CLI::Option* const parser_option = app.add_option(option.name, CLI::callback_t{}, option.help)
                                           ->group(option.section)
                                           ->type_name(option.placeholder)
                                           ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
    if (option.kind == Option::Kind::list) parser_option->expected(1, -1)->allow_extra_args();
  }
  for (const Command& subcommand : subcommands_) {
    subcommand.configure_parser(*app.add_subcommand(subcommand.name_, subcommand.description_));
  }
}

void Command::parse_and_run(int argc, const char* const* argv) {
  std::vector<std::string> arguments = split_empty_values({argv + 1, argv + argc});
  if (arguments == std::vector<std::string>{"help", "--markdown"}) return fmt::print("{}", format_cli_reference(*this));
  if (!arguments.empty() && arguments.front() == "help") {
    arguments.erase(arguments.begin());
    arguments.emplace_back("--help");
  }
  CLI::App app(description_, name_);
  app.set_version_flag("--version", name_ + " " KILN_VERSION);
  app.allow_extras()->require_subcommand(0, 1);
  app.get_formatter()->column_width(28);
  configure_parser(app);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 expects reverse order
  } catch (const CLI::Success& request) {                          // --help or --version
    if (!app.remaining().empty() && app.get_subcommands().empty()) reject_unknown_arguments(app);
    app.exit(request);
    return;
  } catch (const CLI::ParseError& error) {
    throw_invalid_input("{}", error.what());
  }
  dispatch(app, arguments);
}

void Command::dispatch(const CLI::App& app, const std::vector<std::string>& arguments) {
  reject_missing_values(arguments);
  reject_unknown_arguments(app);
  for (Command& subcommand : subcommands_) {
    if (app.got_subcommand(subcommand.name_))
      return subcommand.dispatch(*app.get_subcommand(subcommand.name_), arguments);
  }
  if (!action_) throw_invalid_input("a command is required\n\n{}", app.help(parent_name_));
  for (const Option& option : get_options()) {
    for (const std::string& argument : app.get_option(option.name)->results()) apply_value(option, argument);
  }
  if (!config_path_.empty()) apply_config();
  action_();
}

void Command::reject_missing_values(const std::vector<std::string>& arguments) const {
  const auto find_by_name = [&](const std::string& name) {
    return name.starts_with("--") ? find_option(name.substr(2)) : nullptr;
  };
  for (size_t i = 1; i < arguments.size(); ++i) {
    const Option* const option = find_by_name(arguments[i - 1]);
    if (option == nullptr || option->kind == Option::Kind::flag) continue;
    const std::string next_name = arguments[i].substr(0, arguments[i].find('='));
    if (next_name != "--help" && find_by_name(next_name) == nullptr) continue;
    throw_invalid_input("{0} requires a value, but {1} is an option; to pass it as the value, write {0}={1}",
                        arguments[i - 1], arguments[i]);
  }
}

void Command::reject_unknown_arguments(const CLI::App& app) const {
  std::vector<std::string> unknown_arguments = app.remaining();
  std::erase(unknown_arguments, "--");
  if (unknown_arguments.empty()) return;
  const std::string name = unknown_arguments.front().substr(0, unknown_arguments.front().find('='));
  if (subcommands_.empty() && !name.starts_with('-')) {
    throw_invalid_input(
        "{} does not accept the argument {}; put each value after its option and quote values that contain spaces, as "
        "in: {}",
        name_, format_json_value(unknown_arguments.front()), examples_.substr(0, examples_.find('\n')));
  }
  throw_invalid_input("{} does not accept {}; {}", name_, name, format_option_hint(name, false));
}

std::string Command::format_option_hint(const std::string& name, bool is_config_key) const {
  if (const OptionEquivalent* const equivalent = find_option_equivalent(name, *this)) {
    return fmt::format("did you mean {}{}?{}{}", is_config_key ? "" : "--", equivalent->key,
                       equivalent->note.empty() ? "" : " ", equivalent->note);
  }
  std::vector<std::string> known_names;
  for (const Command& subcommand : subcommands_) known_names.push_back(subcommand.name_);
  for (const Option& option : get_options()) {
    if (option.is_positional() || (is_config_key && option.name == "--config")) continue;
    known_names.push_back(is_config_key ? option.get_key() : option.name);
  }
  // With no similar name, format_suggestion() lists all names, which helps only if they are few.
  constexpr size_t kMaxSuggestionLength = 130;
  if (std::string suggestion = format_suggestion(name, known_names);
      !known_names.empty() && suggestion.size() <= kMaxSuggestionLength) {
    return suggestion;
  }
  return fmt::format("{} `{} --help`", is_config_key ? "valid keys are the option names in" : "see", get_full_name());
}

void Command::apply_config() {
  const Json config = read_json_object(config_path_);
  with_error_context(config_path_.string(), [&] {
    OptionValues values;
    for (const auto& item : config.items()) {
      std::string key = item.key();
      std::replace(key.begin(), key.end(), '_', '-');
      const Option* const option = key == "config" ? nullptr : find_option(key);
      if (option == nullptr) {
        throw_invalid_input("unknown key {}; {}", format_json_value(item.key()), format_option_hint(key, true));
      }
      const bool is_list = option->kind == Option::Kind::list && item.value().is_array();
      if (!values.try_emplace(key).second) throw_invalid_input("duplicate key {}", key);
      if (item.value().is_null()) continue;
      for (const Json& value : is_list ? item.value() : Json::array({item.value()})) {
        if (value.is_structured())
          throw_invalid_input("{} is {}; expected a scalar value", item.key(), format_json_value(value));
        values[key].push_back(value.is_string() ? value.get<std::string>() : value.dump());
      }
    }
    apply_defaults(values);
  });
}

}  // namespace kiln::cli
