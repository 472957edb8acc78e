#pragma once

#include <functional>
#include <string>
#include <vector>

namespace kiln {

struct SubprocessResult {
  enum Termination { exited, signaled, canceled };

  Termination termination = exited;
  int code = 0;        // exit status, or the signal number if a signal terminated the process
  std::string output;  // stdout and stderr interleaved, truncated at about 1 MiB
};

/// Runs the program `arguments[0]` until it exits, or kills it as soon as `should_stop` returns true. The subprocess is
/// also killed if the calling thread exits.
SubprocessResult run_subprocess(const std::vector<std::string>& arguments, const std::function<bool()>& should_stop);

}  // namespace kiln
