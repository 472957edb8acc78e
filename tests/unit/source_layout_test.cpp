#include <regex>

#include "base/text.hpp"
#include "support/test_utils.hpp"

namespace kiln::test {

TEST_CASE("includes follow the directory layering") {
  // A directory may include its own files and those of lower levels. Kernels are level 0 and cannot include host code.
  const std::vector<std::vector<std::string>> levels = {{"base"},
                                                        {"ops", "hub"},
                                                        {"graph", "distributed", "formats"},
                                                        {"optim", "cpu", "cuda", "tokenizer"},
                                                        {"passes", "checkpoint"},
                                                        {"model", "data"},
                                                        {"runtime", "report"},
                                                        {"inference"},
                                                        {"train"},
                                                        {"eval", "bench"},
                                                        {"kernel_tools"},
                                                        {"cli"}};
  const auto get_level = [&](const std::string& directory) {
    for (size_t index = 0; index < levels.size(); ++index) {
      if (std::ranges::count(levels[index], directory) > 0) return index + 1;
    }
    CHECK_MESSAGE(fs::is_directory("kernels_src" / fs::path(directory)), "no level for ", directory);
    return size_t{0};
  };
  const std::regex include_pattern("#include \"(\\w+)/.*");
  int include_count = 0;
  for (const char* root : {"host", "kernels_src"}) {
    for (const fs::path& file : list_files_recursively(root)) {
      const std::string directory = *file.lexically_relative(root).begin();
      for (const std::string& line : split_string(read_file(file), '\n')) {
        std::smatch match;
        if (!line.starts_with("#include") || !std::regex_match(line, match, include_pattern) || match[1] == directory)
          continue;
        const bool is_allowed = get_level(match[1]) == 0 || get_level(match[1]) < get_level(directory);
        CHECK_MESSAGE(is_allowed, file.string(), ": ", line);
        ++include_count;
      }
    }
  }
  CHECK(include_count > 100);
}

TEST_CASE("no host directory has more than 20 source files") {
  std::map<fs::path, int> file_counts;
  for (const fs::path& file : list_files_recursively("host")) ++file_counts[file.parent_path()];
  CHECK(file_counts.size() > 10);
  for (const auto& entry : file_counts) CHECK_MESSAGE(entry.second <= 20, entry.first.string());
}

// Such an ODR violation links silently, and both types then use the constructor and destructor of one of them.
TEST_CASE("no two headers define a type with the same qualified name") {
  const std::regex namespace_pattern(R"(namespace (\S+) \{)");
  const std::regex definition_pattern(R"((?:struct|class|enum class) (\w+)(?: final)?(?: : .*)? \{.*)");
  std::map<std::string, fs::path> defining_headers;
  for (const fs::path& file : list_files_recursively("host")) {
    if (file.extension() != ".hpp") continue;
    std::string scope;
    for (const std::string& line : split_string(read_file(file), '\n')) {
      std::smatch match;
      if (std::regex_match(line, match, namespace_pattern)) scope = match[1];
      if (!std::regex_match(line, match, definition_pattern)) continue;
      const auto it = defining_headers.emplace(scope + "::" + match[1].str(), file).first;
      CHECK_MESSAGE(it->second == file, it->first);
    }
  }
  CHECK(defining_headers.size() > 100);
}

}  // namespace kiln::test
