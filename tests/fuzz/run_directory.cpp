// Seeds: tests/fixtures/format_1/whole/*.json* tests/fixtures/format_1/whole/checkpoints/*/checksums.json
#include "checkpoint/run_state.hpp"
#include "formats/metrics.hpp"
#include "fuzz/fuzz.hpp"
#include "fuzz/temporary_file.hpp"

using namespace kiln;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const fs::path path = test::write_temporary_file("checksums.json", {reinterpret_cast<const char*>(data), size});
  const auto run_reader = [&](const auto& read) { test::run_parser(data, size, [&](std::string_view) { read(); }); };
  run_reader([&] { verify_checksums(path.parent_path()); });
  run_reader([&] { test::require(!serialize_run_state(read_run_state(path)).empty()); });
  run_reader([&] {
    read_metrics(path, [](const StepMetrics& line) { test::require(line.step > 0 && line.batch_size >= 0); });
  });
  run_reader([&] { read_samples(path, [](const Sample& line) { test::require(line.step > 0); }); });
  run_reader([&] { test::require((StepLog(path, 3), fs::file_size(path) <= size + 1)); });
  return 0;
}
