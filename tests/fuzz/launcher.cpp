// Seeds: tests/fixtures/formats/launcher.txt
// Opens no connection: each input line is the value of one launcher environment variable, and the last is --meet.
#include <array>

#include "base/text.hpp"
#include "distributed/rank_config.hpp"
#include "fuzz/fuzz.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  return test::run_parser(data, size, [](std::string_view lines) {
    // putenv does not copy its argument, whereas setenv would retain a copy of every value.
    static std::array<std::string, 6> env_entries;
    constexpr std::array kVariableNames = {"RANK",        "WORLD_SIZE",         "LOCAL_RANK", "LOCAL_WORLD_SIZE",
                                           "MASTER_ADDR", "SLURM_STEP_NODELIST"};
    for (size_t i = 0; i < kVariableNames.size(); ++i) {
      unsetenv(kVariableNames[i]);
      env_entries[i] = fmt::format("{}={}", kVariableNames[i], consume_line(lines));
      putenv(env_entries[i].data());
    }
    const std::optional<RankConfig> rank_config = read_launcher_rank_config(std::string(consume_line(lines)));
    if (!rank_config) return;
    test::require(rank_config->rank >= 0 && rank_config->rank < rank_config->world_size &&
                  rank_config->world_size <= kMaxWorldSize && rank_config->port > 0 && rank_config->port < 1 << 16);
  });
}
