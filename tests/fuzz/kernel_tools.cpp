// Seeds: kernels_src/examples/*.cu
#include <stdexcept>

#include "cuda/jit/cubin.hpp"
#include "cuda/jit/sources.hpp"
#include "cuda/jit/tunables.hpp"
#include "fuzz/fuzz.hpp"
#include "fuzz/temporary_file.hpp"
#include "kernel_tools/launch_arguments.hpp"

using namespace kiln;

namespace {

void fuzz_kernel_source(std::string_view file) {
  const cuda::KernelSources sources(test::write_temporary_file("examples/hello.cu", file).parent_path().parent_path());
  const std::string& text = sources.find_includes("examples/hello.cu").front()->text;
  test::require(cuda::enumerate_tuning_configs(text).front().text == text);
}

void fuzz_kernel_argument(std::string_view text) {
  // Skip large element counts: a valid argument can request a buffer of several gigabytes.
  if (text.size() > 64 || text.find(']') - text.find('[') > 5) return;
  const KernelArgument argument = KernelArgument::parse(std::string(text));
  test::require(!argument.format_element(argument.get_element_count() - 1).empty());
}

void fuzz_dimensions(std::string_view text) { test::require(parse_dimensions(std::string(text))[0] > 0); }

void fuzz_cubin(std::string_view file) {
  try {
    test::require(cuda::find_symbol(file, "k").value_or("").size() <= file.size());
  } catch (const std::out_of_range&) {
    // Only NVRTC output reaches this parser, so the only requirement is that it does not read out of bounds.
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  for (const auto fuzz_function : {fuzz_kernel_source, fuzz_kernel_argument, fuzz_dimensions, fuzz_cubin}) {
    test::run_parser(data, size, fuzz_function);
  }
  return 0;
}
