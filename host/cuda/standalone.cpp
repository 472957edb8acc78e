#include "cuda/standalone.hpp"

#include <fmt/ranges.h>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cuda/jit/kernel.hpp"
#include "cuda/jit/nvrtc.hpp"

namespace kiln::cuda {
namespace {

/// Separate from DriverApi because these functions require CUDA 12.4.
struct ReflectionApi {
  const SharedLibrary& library = get_driver().library;
  LibraryFunction<CUresult(unsigned*, CUmodule)> get_function_count{library, "cuModuleGetFunctionCount"};
  LibraryFunction<CUresult(CUfunction*, unsigned, CUmodule)> enumerate_functions{library, "cuModuleEnumerateFunctions"};
  LibraryFunction<CUresult(const char**, CUfunction)> get_name{library, "cuFuncGetName"};
  LibraryFunction<CUresult(CUfunction, size_t, size_t*, size_t*)> get_parameter_info{library, "cuFuncGetParamInfo"};
};

CUfunction find_kernel(CUmodule module, std::string kernel_name, const ReflectionApi& reflection) {
  unsigned function_count = 0;
  reflection.get_function_count(&function_count, module);
  if (function_count == 0) throw_invalid_input("the file has no __global__ function");
  std::vector<CUfunction> functions(function_count);
  reflection.enumerate_functions(functions.data(), function_count, module);
  std::vector<std::string> names;
  for (CUfunction function : functions) {
    const char* name = nullptr;
    reflection.get_name(&name, function);
    names.emplace_back(name);
    const bool is_mangled_match = names.back().starts_with(fmt::format("_Z{}{}", kernel_name.size(), kernel_name));
    if ((kernel_name.empty() && function_count == 1) || is_mangled_match) kernel_name = name;
  }
  if (kernel_name.empty())
    throw_invalid_input("the file has several kernels; choose with --kernel among {}", fmt::join(names, ", "));
  CUfunction function = nullptr;
  if (get_driver().cuModuleGetFunction.unchecked(&function, module, kernel_name.c_str()) != CUDA_SUCCESS) {
    throw_invalid_input("the file has no kernel {}; {}", kernel_name, format_suggestion(kernel_name, names));
  }
  return function;
}

void check_arguments(CUfunction function, std::span<const StandaloneArgument> arguments,
                     const ReflectionApi& reflection) {
  std::vector<size_t> expected_sizes;
  for (size_t offset = 0, size = 0;
       reflection.get_parameter_info.unchecked(function, expected_sizes.size(), &offset, &size) == CUDA_SUCCESS;) {
    expected_sizes.push_back(size);
  }
  std::vector<size_t> actual_sizes;
  for (const StandaloneArgument& argument : arguments) {
    actual_sizes.push_back(argument.kind == StandaloneArgument::scalar ? argument.bytes.size() : sizeof(void*));
  }
  if (actual_sizes != expected_sizes)
    throw_invalid_input("the kernel expects arguments of {} bytes, but got {}; a buffer is passed as an 8-byte pointer",
                        expected_sizes, actual_sizes);
}

}  // namespace

std::string load_module_image(const fs::path& file, const Compiler& compiler) {
  const fs::path extension = file.extension();
  if (extension == ".ptx" || extension == ".cubin" || extension == ".fatbin") return read_file(file);
  if (extension != ".cu") throw_invalid_input("{} is not a .cu, .ptx, .cubin or .fatbin file", file.string());
  const Source source{file.filename(), file, read_source(file)};
  std::vector<const Source*> files = {&source};
  for (const auto& [path, header] : compiler.sources.get_files()) {
    if (!path.ends_with(".cu")) files.push_back(&header);
  }
  std::vector<std::string> options = compiler.make_nvrtc_options({.constants = {{"ELEMENT", "float"}}});
  options.push_back("-I" + fs::absolute(file).parent_path().string());
  return run_nvrtc(files, options).cubin;
}

double launch_standalone(const std::string& image, const StandaloneLaunchConfig& launch_config,
                         std::span<StandaloneArgument> arguments) {
  CUmodule module = nullptr;
  try {
    get_driver().cuModuleLoadData(&module, image.c_str());
  } catch (const Error& error) {
    throw_invalid_input("the driver cannot load the file on this GPU: {}", error.what());
  }
  const auto module_guard = make_shared_handle(module, get_driver().cuModuleUnload);
  const ReflectionApi reflection;
  CUfunction function = find_kernel(module, launch_config.kernel_name, reflection);
  check_arguments(function, arguments, reflection);
  get_driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  static_cast<int>(launch_config.smem_bytes));

  const Stream stream;
  std::vector<std::shared_ptr<std::byte>> buffers(arguments.size());
  std::vector<void*> addresses(arguments.size());
  std::vector<void*> parameters;
  for (size_t i = 0; i < arguments.size(); ++i) {
    auto& [kind, bytes] = arguments[i];
    parameters.push_back(kind == StandaloneArgument::scalar ? static_cast<void*>(bytes.data()) : &addresses[i]);
    if (kind == StandaloneArgument::scalar) continue;
    // With unified virtual addressing, the kernel can access pinned host memory through the host pointer.
    buffers[i] = (kind == StandaloneArgument::host_buffer ? allocate_pinned : allocate_on_device)(std::ssize(bytes));
    stream.copy_async(addresses[i] = buffers[i].get(), bytes.data(), bytes.size());
  }
  const Stream::Task launch_task = [&] {
    launch_kernel(function, launch_config.grid, launch_config.block, launch_config.smem_bytes, stream,
                  parameters.data());
  };
  const double seconds = stream.time_tasks({&launch_task, 1}).front();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (buffers[i]) stream.copy_async(arguments[i].bytes.data(), addresses[i], arguments[i].bytes.size());
  }
  stream.synchronize();
  return seconds;
}

}  // namespace kiln::cuda
