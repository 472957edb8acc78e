#include <fmt/ranges.h>

#include "cli/commands/kernels.hpp"
#include "kernel_tools/launch_arguments.hpp"

namespace kiln::cli {
namespace {

struct KernelsRunOptions {
  fs::path file;
  cuda::StandaloneLaunchConfig launch;
  i64 print_count = 8;
  DeviceSettings device{.device = "cuda"};
};

void print_buffer(size_t argument_index, const KernelArgument& buffer, i64 max_count) {
  std::vector<std::string> values;
  for (i64 i = 0; i < std::min(buffer.get_element_count(), max_count); ++i) values.push_back(buffer.format_element(i));
  if (buffer.get_element_count() > max_count + 1) values.emplace_back("...");
  if (buffer.get_element_count() > max_count) values.push_back(buffer.format_element(buffer.get_element_count() - 1));
  fmt::print("argument {}, {}[{}]: {}\n", argument_index + 1, buffer.type, buffer.get_element_count(),
             fmt::join(values, " "));
}

void run_kernel(const KernelsRunOptions& options, const std::vector<std::string>& argument_strings) {
  if (options.file.empty()) throw_invalid_input("run requires a .cu, .ptx, .cubin or .fatbin file");
  if (!fs::exists(options.file))
    throw_invalid_input("{} does not exist; `kiln kernels export DIR` writes example kernels to DIR/examples",
                        options.file.string());
  std::vector<KernelArgument> arguments;
  std::vector<cuda::StandaloneArgument> values;
  values.reserve(argument_strings.size());
  for (const std::string& text : argument_strings)
    values.push_back(std::move(arguments.emplace_back(KernelArgument::parse(text)).value));

  const Device device = open_device(options.device);
  const std::string image =
      cuda::load_module_image(options.file, device.get_cuda_backend("kernels run").get_compiler());
  const double seconds =
      with_error_context(options.file.string(), [&] { return cuda::launch_standalone(image, options.launch, values); });
  for (size_t i = 0; i < arguments.size(); ++i) {
    arguments[i].value = std::move(values[i]);
    if (arguments[i].value.kind != cuda::StandaloneArgument::scalar) print_buffer(i, arguments[i], options.print_count);
  }
  log_info("the launch took {:.1f} us", 1e6 * seconds);
}

}  // namespace

void add_kernel_run_command(Command& kernels) {
  Command& command = kernels.add_subcommand(
      "run", "Launch a standalone kernel from a file and print its output and buffers",
      "kiln kernels run my-kernels/examples/hello.cu --grid 2 --block 3\n"
      "kiln kernels run my-kernels/examples/vector_add.cu --block 8 'f32[8]=iota' 'f32[8]=0.5' 'f32[8]' u32=8");
  auto& options = command.create_options<KernelsRunOptions>();
  auto& argument_strings = command.create_options<std::vector<std::string>>();
  cuda::StandaloneLaunchConfig& launch = options.launch;
  command.add_path("FILE", "", "Kernel file: .cu, .ptx, .cubin or .fatbin", options.file);
  command.add_list("ARG", "",
                   "Kernel arguments: a scalar TYPE=VALUE, or a buffer [host:]TYPE[COUNT][=iota|random|VALUE,...]",
                   argument_strings);
  command.add_text("--kernel", "NAME", "Name of the kernel to launch, if the file defines several", launch.kernel_name);
  command.add_text("--grid", "X[,Y[,Z]]", "Grid dimensions in thread blocks (default: 1)",
                   [&launch](const std::string& text) { launch.grid = parse_dimensions(text); });
  command.add_text("--block", "X[,Y[,Z]]", "Block dimensions in threads (default: 1)",
                   [&launch](const std::string& text) { launch.block = parse_dimensions(text); });
  command.add_number("--shared", {0, 1 << 20}, "Dynamic shared memory per block, in bytes", launch.smem_bytes);
  command.add_number("--show", kNonNegativeRange, "Number of leading elements to print from each buffer",
                     options.print_count);
  command.add_text("--device", "D", "Device: cuda or cuda:N", options.device.device);
  command.add_flag("--line-info", "Compile with line information so that Nsight Compute can show source lines",
                   options.device.kernels.line_info);
  command.set_action([&options, &argument_strings] { run_kernel(options, argument_strings); });
}

}  // namespace kiln::cli
