#pragma once

#include <string>
#include <vector>

namespace kiln::cuda {

/// A kernel constant that is marked for autotuning by a line such as
///   constexpr int kWarps = 4;  // tune: 2 4 8
struct Tunable {
  std::string name;
  std::string value;
  std::vector<std::string> candidates;  // the current value is first
  size_t value_offset = 0;              // offset of the value in the source text
};

std::vector<Tunable> find_tunables(const std::string& text);

struct TuningConfig {
  std::string description;  // such as "kWarps=4 kStages=2"
  std::string text;
};

/// Returns a version of `text` for every combination of candidate values, the unmodified one first. Throws if there are
/// more than 512 combinations.
std::vector<TuningConfig> enumerate_tuning_configs(const std::string& text);

}  // namespace kiln::cuda
