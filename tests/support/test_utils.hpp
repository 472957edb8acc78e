#pragma once

#include <doctest/doctest.h>

#include "base/error.hpp"
#include "runtime/device.hpp"
#include "support/test_conditions.hpp"

namespace kiln::test {

/// Each device is opened once and reused by all tests in the process.
const Device& get_cpu_device();
const Device& get_gpu_device(DType precision);

/// Returns $KILN_FIXTURES if set, otherwise tests/fixtures in the current directory, as an absolute path.
fs::path get_fixtures_directory();

/// Returns the path of the `kiln` executable in the same directory as the test executable.
fs::path get_kiln_executable();

/// Creates a temporary directory and removes it recursively on destruction.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  [[nodiscard]] const fs::path& get_path() const { return path_; }
  [[nodiscard]] std::string read_contents(const fs::path& name) const { return read_file(path_ / name); }
  fs::path write_contents(const fs::path& name, std::string_view bytes) const;

  struct CommandResult {
    int exit_code;
    std::string out, err;
  };

  /// Runs `command` in the directory, with this build's `kiln` first in PATH and KILN_CACHE_DIR set to `.cache`.
  CommandResult run_shell(const std::string& command) const;

 private:
  fs::path path_;
};

/// Returns the message of the invalid-input Error that `action` throws. Any other outcome fails the test.
std::string expect_invalid_input(const std::function<void()>& action);

/// Returns the relative L2 error, ||actual - expected|| / ||expected||, or NaN if either input contains NaN.
double compute_relative_error(std::span<const float> actual, std::span<const float> expected);

/// Returns the bytes of an llm.c token shard. `bits_per_token` is 16 or 32.
std::string make_shard(const std::vector<i32>& tokens, int bits_per_token = 16);

}  // namespace kiln::test

#define CHECK_CONTAINS(text, substring)                                       \
  do {                                                                        \
    const std::string searched_ = (text);                                     \
    CHECK_MESSAGE(searched_.find(substring) != std::string::npos, searched_); \
  } while (false)
