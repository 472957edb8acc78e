#include "cli/commands/commands.hpp"

int main(int argc, char** argv) {
  using namespace kiln;
  const auto print_error = [](const char* message) { std::fprintf(stderr, "kiln: %s\n", message); };
  try {
    cli::Command root("kiln", "Train GPT-2 models and generate text, with CUDA kernels compiled at startup.",
                      "kiln train --model gpt2 --data notes/ --out runs/notes\n"
                      "kiln generate --model runs/notes --prompt 'Once upon'\n"
                      "kiln help train");
    for (const auto& [help_order, add_command] : cli::get_command_registry()) add_command(root);
    root.parse_and_run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) throw_runtime_error("cannot write to standard output");
    return 0;
  } catch (const Error& error) {
    print_error(error.what());
    return error.get_status();
  } catch (const std::exception& error) {
    print_error(error.what());
    return Error::failure;
  }
}
