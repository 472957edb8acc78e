#include "cuda/jit/tunables.hpp"

#include <algorithm>
#include <regex>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln::cuda {

std::vector<Tunable> find_tunables(const std::string& text) {
  constexpr size_t kMaxLineLength = 500;
  static const std::regex declaration_pattern(R"(^\s*constexpr\s+\w+\s+(\w+)\s*=\s*([^;]+);\s*//\s*tune:(.*)$)");
  std::vector<Tunable> tunables;
  size_t line_offset = 0;
  for (const std::string& line : split_string(text, '\n')) {
    std::smatch match;
    if (line.size() < kMaxLineLength && std::regex_match(line, match, declaration_pattern)) {
      Tunable& tunable =
          tunables.emplace_back(Tunable{match[1], match[2], {match[2].str()}, line_offset + match.position(2)});
      std::string candidates = match[3];
      std::replace(candidates.begin(), candidates.end(), ',', ' ');
      for (const std::string& candidate : split_string(candidates, ' ')) {
        if (!candidate.empty() && candidate != tunable.value) tunable.candidates.push_back(candidate);
      }
    }
    line_offset += line.size() + 1;
  }
  return tunables;
}

std::vector<TuningConfig> enumerate_tuning_configs(const std::string& text) {
  constexpr size_t kMaxConfigCount = 512;
  const std::vector<Tunable> tunables = find_tunables(text);
  std::vector<TuningConfig> configs = {{"", text}};
  // Iterate in reverse, so that a replacement does not shift the offsets of the remaining tunables.
  for (auto tunable = tunables.rbegin(); tunable != tunables.rend(); ++tunable) {
    if (configs.size() * tunable->candidates.size() > kMaxConfigCount)
      throw_invalid_input("the tunables have more than {} combinations; list fewer candidate values", kMaxConfigCount);
    std::vector<TuningConfig> expanded_configs;
    for (const std::string& candidate : tunable->candidates) {
      for (TuningConfig config : configs) {
        config.description.insert(
            0, fmt::format("{}={}{}", tunable->name, candidate, config.description.empty() ? "" : " "));
        config.text.replace(tunable->value_offset, tunable->value.size(), candidate);
        expanded_configs.push_back(std::move(config));
      }
    }
    configs = std::move(expanded_configs);
  }
  return configs;
}

}  // namespace kiln::cuda
