// kiln's equivalents of the options of transformers and TRL.
#pragma once

#include <span>
#include <string_view>

#include "base/option_table.hpp"

namespace kiln::cli {

struct OptionEquivalent {
  std::string_view foreign_names;  // separated by spaces, in snake case
  std::string_view key;            // kiln's option, without the leading dashes
  std::string_view note;           // how it differs, if it does
  std::string_view required_key;   // restricts the entry to commands that also have this option
};

std::span<const OptionEquivalent> get_option_equivalents();

/// Returns the entry for `foreign_name` whose option is in `options`, or null. Leading dashes are ignored, and dashes
/// match underscores.
const OptionEquivalent* find_option_equivalent(std::string foreign_name, const OptionTable& options);

}  // namespace kiln::cli
