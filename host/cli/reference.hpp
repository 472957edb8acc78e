#pragma once

#include "cli/command.hpp"

namespace kiln::cli {

/// Returns docs/cli.md: the options of every command below `root`, as Markdown.
std::string format_cli_reference(const Command& root);

}  // namespace kiln::cli
