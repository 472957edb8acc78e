// Parses the command-line syntax for the kernel arguments of `kernels run`.
#pragma once

#include "cuda/standalone.hpp"

namespace kiln {

struct KernelArgument {
  std::string type;
  cuda::StandaloneArgument value;

  /// Parses TYPE=VALUE or [host:]TYPE[COUNT][=FILL]. FILL is iota, random, or a list of values that is repeated.
  static KernelArgument parse(const std::string& text);

  [[nodiscard]] i64 get_element_count() const;

  /// Formats the element at `index`.
  [[nodiscard]] std::string format_element(i64 index) const;
};

/// Parses grid or block dimensions such as "4", "4,2" or "4,2,1". Omitted dimensions are 1.
std::array<unsigned, 3> parse_dimensions(const std::string& text);

}  // namespace kiln
