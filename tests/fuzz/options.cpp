// Seeds: tests/fixtures/formats/options.json
#include "base/text.hpp"
#include "cli/command.hpp"
#include "fuzz/fuzz.hpp"
#include "fuzz/temporary_file.hpp"

using namespace kiln;

namespace {

/// Parses `arguments` with a command that has one option of each type.
void run_test_command(const std::vector<std::string>& arguments) {
  std::vector<std::string> data;
  fs::path out;
  i64 steps = 1;
  std::optional<double> learning_rate;
  bool overwrite = false;
  size_t schedule_index = 0;
  cli::Command root("kiln", "");
  cli::Command& command = root.add_subcommand("train", "");
  command.add_list("--data", "PATH", "", data);
  command.add_path("--out", "DIR", "", out);
  command.add_number("--steps", {1, 1e12}, "", steps);
  command.add_number("--min-lr", {0, 1}, "", learning_rate);
  command.add_choice("--schedule", "", {"cosine", "linear"}, schedule_index);
  command.add_flag("--overwrite", "", overwrite);
  command.add_config_option();
  command.set_action([&] {
    test::require(schedule_index < 2 && steps >= 1 && learning_rate.value_or(0) >= 0 && learning_rate.value_or(0) <= 1);
  });
  std::vector<const char*> argv = {"kiln", "train"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  root.parse_and_run(static_cast<int>(argv.size()), argv.data());
}

void fuzz_config_file(std::string_view file) {
  run_test_command({"--config", test::write_temporary_file("run.json", file)});
}

void fuzz_arguments(std::string_view text) {
  // Skip --config, which would read an arbitrary file named by the input.
  if (text.find("config") == std::string_view::npos) run_test_command(split_string(text, ' '));
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  test::run_parser(data, size, fuzz_config_file);
  return test::run_parser(data, size, fuzz_arguments);
}
