// Runs every example in the help text with small models and data, and checks every relative link in the manual.
#include <regex>

#include "support/cli_fixture.hpp"

namespace kiln::test {
namespace {

/// Creates the directory `start` with every file that the examples reference. The local directory `gpt2` takes
/// precedence over the hub model of that name.
constexpr const char* kSetupScript = R"sh(set -e; mkdir -p start/notes start/books; cd start
  for name in book.txt notes/a.txt books/a.txt; do cat ../text.txt ../text.txt >$name; done
  echo '{{"vocab_size": 256, "n_positions": 1024, "n_embd": 16, "n_layer": 1, "n_head": 1}}' >long.json
  for run in 1 2; do kiln train --device cpu --model long.json --data notes --batch 1 --steps 1 --out runs/$run; done
  cp -r runs/1/model gpt2
  cp '{0}/model_v1.bin' gpt2_124M.bin
  cp '{0}/state_v1.bin' gpt2_124M_debug_state.bin
  kiln kernels export my-kernels)sh";

std::string scale_down_example(std::string example) {
  for (const auto& [pattern, replacement] : {std::pair{"gpt2-124m", "tiny"},
                                             {"--steps [0-9]+", "--steps 2"},
                                             {"--batch [0-9]+", "--batch 2"},
                                             {"--seq [0-9]+", "--seq 16"},
                                             {"--vocab-size [0-9]+", "--vocab-size 260"},
                                             {"kiln (kernels )?bench .*", "$& --seconds 0"}}) {
    example = std::regex_replace(example, std::regex(pattern), replacement);
  }
  return example;
}

/// Returns the indented lines under `heading` in `help`, without their indentation.
std::vector<std::string> get_section_lines(const std::string& help, const std::string& heading) {
  std::smatch match;
  if (!std::regex_search(help, match, std::regex("\n" + heading + ": *\n((.+\n)+)", std::regex::icase))) return {};
  std::vector<std::string> lines = split_string(match.str(1), '\n');
  std::erase_if(lines, [](const std::string& line) { return line.starts_with("   "); });  // continuation lines
  for (std::string& line : lines) line.erase(0, line.find_first_not_of(' '));
  return lines;
}

/// Runs the examples of `command` and, recursively, of its subcommands. Returns the number of commands visited.
int check_help_examples(const CliFixture& fixture, const std::string& command) {
  INFO(command);
  const std::string help = fixture.run_shell(command + " --help").out;
  const std::vector<std::string> examples = get_section_lines(help, "Examples?");
  REQUIRE_FALSE(examples.empty());
  fixture.run_shell("rm -rf workdir; cp -a start workdir");
  for (const std::string& example : examples) {
    CHECK(example.starts_with(command));
    const auto result =
        fixture.run_shell("cd workdir; HF_HUB_OFFLINE=1 KILN_CACHE_DIR=../.cache " + scale_down_example(example));
    const bool lacks_gpu =
        !has_gpu() && std::regex_search(result.err, std::regex("kiln: .*(needs a GPU|NVIDIA driver)"));
    CHECK_MESSAGE((result.exit_code == 0 || (lacks_gpu && example.find("my-kernels") != std::string::npos)), example,
                  "\n", result.err);
  }
  int command_count = 1;
  for (const std::string& line : get_section_lines(help, "Subcommands"))
    command_count += check_help_examples(fixture, command + ' ' + line.substr(0, line.find(' ')));
  return command_count;
}

}  // namespace

TEST_CASE("every command has help examples that run successfully") {
  const CliFixture fixture;
  const auto setup_result =
      fixture.run_shell(fmt::format(kSetupScript, (get_fixtures_directory() / "formats/llmc").string()));
  REQUIRE_MESSAGE(setup_result.exit_code == 0, setup_result.err);
  CHECK(check_help_examples(fixture, "kiln") >= 22);
  CHECK(fixture.run_shell("kiln help kernels list").out == fixture.run_shell("kiln kernels list --help").out);
}

TEST_CASE("every relative link in the manual points to an existing file") {
  const std::regex link_pattern(R"(\]\(([^):#]+)[)#])");
  std::vector<fs::path> pages = expand_glob("docs/*.md");
  pages.insert(pages.end(), {"README.md", "CHANGELOG.md", "CONTRIBUTING.md"});
  int link_count = 0;
  for (const fs::path& page : pages) {
    const std::string text = read_file(page);
    for (std::sregex_iterator match(text.begin(), text.end(), link_pattern), end; match != end; ++match, ++link_count) {
      CHECK_MESSAGE(fs::exists(page.parent_path() / match->str(1)), page.string(), ": ", match->str(1));
    }
  }
  CHECK(link_count > 20);
}

}  // namespace kiln::test
