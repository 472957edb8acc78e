#pragma once

#include <map>

#include "cli/command.hpp"

namespace kiln::cli {

using AddCommand = void (*)(Command& root);

/// Returns the registered commands, keyed by their order in the help.
inline std::multimap<int, AddCommand>& get_command_registry() {
  static std::multimap<int, AddCommand> registry;
  return registry;
}

/// Registers a command during static initialization. Each command's file defines one, so adding a command changes no
/// other file.
struct Registration {
  Registration(int help_order, AddCommand add_command) { get_command_registry().emplace(help_order, add_command); }
};

}  // namespace kiln::cli
