#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace kiln {

/// kiln's only exception type. `main` prints its message on one line and uses its status as the exit code.
class Error : public std::runtime_error {
 public:
  enum Status { failure = 1, invalid_input = 2 };

  Error(Status status, const std::string& message) : std::runtime_error(message), status_(status) {}

  [[nodiscard]] Status get_status() const { return status_; }

 private:
  Status status_;
};

/// Throws an error that the user can fix (exit code 2). The message should name the file or key, the invalid value and
/// the accepted values.
template <class... Args>
[[noreturn]] void throw_invalid_input(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(Error::invalid_input, fmt::vformat(message, fmt::make_format_args(args...)));
}

/// Throws an error that is not caused by invalid input (exit code 1).
template <class... Args>
[[noreturn]] void throw_runtime_error(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(Error::failure, fmt::vformat(message, fmt::make_format_args(args...)));
}

/// Returns the description of the current errno.
inline std::string get_errno_message() { return std::generic_category().message(errno); }

/// Calls `function` and prefixes the message of any Error it throws with `context`, such as a path or an op label.
template <class Function>
decltype(auto) with_error_context(std::string_view context, Function&& function) {
  try {
    return function();
  } catch (const Error& error) {
    throw Error(error.get_status(), fmt::format("{}: {}", context, error.what()));
  }
}

/// Writes one line of progress or diagnostics to stderr.
template <class... Args>
void log_info(fmt::format_string<Args...> message, Args&&... args) {
  std::fflush(stdout);  // preserves the order of stdout and stderr when both are redirected to one file
  std::fputs((fmt::vformat(message, fmt::make_format_args(args...)) + '\n').c_str(), stderr);
}

}  // namespace kiln
