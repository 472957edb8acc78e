#include "cli/reference.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.hpp"
#include "cli/option_equivalents.hpp"

namespace kiln::cli {
namespace {

/// Escapes `text` for a Markdown table cell.
std::string escape_cell(std::string_view text) {
  std::string cell;
  for (const char character : text) {
    if (std::string_view("|*[<").find(character) != std::string_view::npos) cell += '\\';
    cell += character == '\n' ? ' ' : character;
  }
  return cell;
}

std::string format_option_row(const Option& option, bool is_resumable) {
  const std::string usage = option.placeholder.empty() ? option.name : option.name + ' ' + option.placeholder;
  return fmt::format("| `{}{}` | {}{} |\n", usage, option.kind == Option::Kind::list ? "..." : "",
                     escape_cell(option.help),
                     is_resumable && option.has_any_flag(Option::fixed_on_resume) ? ". Fixed on resume" : "");
}

/// `first_commands` maps each titled section's text to the command under which it is printed, so that later commands
/// link to it.
std::string format_command(const Command& command, std::map<std::string, std::string>& first_commands) {
  std::string text = fmt::format("\n## {}\n\n{}.\n\n```sh\n{}\n```\n", command.get_full_name(),
                                 command.get_description(), command.get_examples());
  std::vector<std::string> titles;
  std::map<std::string, std::string> rows_by_title;
  for (const Option& option : command.get_options()) {
    if (!rows_by_title.contains(option.section)) titles.push_back(option.section);
    rows_by_title[option.section] += format_option_row(option, command.find_option("resume") != nullptr);
  }
  for (const std::string& title : titles) {
    const std::string table = fmt::format("\n| {} | |\n|---|---|\n{}", title, rows_by_title[title]);
    const auto [first_command, is_new] = first_commands.emplace(table, command.get_full_name());
    if (is_new || title == "Options") {
      text += table;
      continue;
    }
    text += fmt::format("\nIt also takes the \"{}\" options of [{}](#{}).\n", title, first_command->second,
                        fmt::join(split_string(first_command->second, ' '), "-"));
  }
  for (const Command& subcommand : command.get_subcommands()) text += format_command(subcommand, first_commands);
  return text;
}

}  // namespace

std::string format_cli_reference(const Command& root) {
  std::string text =
      "# CLI reference\n\n"
      "`kiln help --markdown > docs/cli.md` generates this page from the option tables.\n";
  std::map<std::string, std::string> first_commands;
  for (const Command& command : root.get_subcommands()) text += format_command(command, first_commands);
  text += "\n## Options of transformers and TRL\n\n| transformers or TRL | kiln | Note |\n|---|---|---|\n";
  for (const OptionEquivalent& equivalent : get_option_equivalents()) {
    text += fmt::format("| `{}` | `--{}` | {} |\n", fmt::join(split_string(equivalent.foreign_names, ' '), "`, `"),
                        equivalent.key, equivalent.note);
  }
  return text;
}

}  // namespace kiln::cli
