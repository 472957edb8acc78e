#pragma once

#include "kernel_tools/op_cases.hpp"

namespace kiln {

struct CheckResult {
  OpCase op_case;
  double error_ratio = 0;     // error / tolerance
  std::string error_message;  // empty if the case passed
};

/// Runs each case twice on random inputs. A case passes if it matches the reference, both runs are bitwise identical,
/// and it writes only to its outputs and its workspace.
std::vector<CheckResult> check_cases(Backend& backend, const std::vector<OpCase>& cases);

}  // namespace kiln
