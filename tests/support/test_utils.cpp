#include "support/test_utils.hpp"

#include <sys/wait.h>

#include <cmath>

namespace kiln::test {

const Device& get_cpu_device() {
  static const Device device = open_device({.device = "cpu", .quiet = true});
  return device;
}

const Device& get_gpu_device(DType precision) {
  static std::map<DType, Device> devices;
  if (!devices.contains(precision)) {
    devices[precision] = open_device({.device = "cuda", .precision = std::string(get_name(precision)), .quiet = true});
  }
  return devices[precision];
}

fs::path get_fixtures_directory() { return fs::absolute(get_env("KILN_FIXTURES").value_or("tests/fixtures")); }

fs::path get_kiln_executable() { return fs::read_symlink("/proc/self/exe").parent_path() / "kiln"; }

TemporaryDirectory::TemporaryDirectory() : path_(make_temporary_path(fs::temp_directory_path() / "kiln-test")) {
  make_directories(path_);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TemporaryDirectory::write_contents(const fs::path& name, std::string_view bytes) const {
  make_directories((path_ / name).parent_path());
  write_file(path_ / name, bytes);
  return path_ / name;
}

TemporaryDirectory::CommandResult TemporaryDirectory::run_shell(const std::string& command) const {
  const std::string command_line =
      fmt::format("cd '{}' && export PATH='{}':\"$PATH\" KILN_CACHE_DIR=.cache && ({}) >.out 2>.err", path_.string(),
                  get_kiln_executable().parent_path().string(), command);
  const int status = std::system(command_line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_contents(".out"), read_contents(".err")};
}

std::string expect_invalid_input(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    CHECK_MESSAGE(error.get_status() == Error::invalid_input, std::string(error.what()));
    return error.what();
  }
  FAIL_CHECK("expected an invalid-input Error, but no exception was thrown");
  return {};
}

double compute_relative_error(std::span<const float> actual, std::span<const float> expected) {
  REQUIRE(actual.size() == expected.size());
  double expected_square_sum = 0;
  double error_square_sum = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    expected_square_sum += std::pow(expected[i], 2);
    error_square_sum += std::pow(static_cast<double>(actual[i]) - expected[i], 2);
  }
  return error_square_sum == 0 ? 0 : std::sqrt(error_square_sum / expected_square_sum);
}

std::string make_shard(const std::vector<i32>& tokens, int bits_per_token) {
  std::vector<i32> header = {bits_per_token == 16 ? 20240520 : 20240801, bits_per_token == 16 ? 1 : 7,
                             static_cast<i32>(tokens.size())};
  header.resize(256);
  std::string bytes(to_byte_view(std::span(header)));
  for (const i32& token : tokens) bytes += to_byte_view(std::span(&token, 1)).substr(0, bits_per_token / 8);
  return bytes;
}

}  // namespace kiln::test
