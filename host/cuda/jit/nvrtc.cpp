#include "cuda/jit/nvrtc.hpp"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include "base/error.hpp"
#include "cuda/libraries/driver.hpp"

namespace kiln::cuda {

template <class Signature>
void check_status(nvrtcResult status, const LibraryFunction<Signature>& function) {
  if (status != NVRTC_SUCCESS) throw_runtime_error("{} failed with error {}", function.name, static_cast<int>(status));
}

namespace {

int get_nvrtc_version(const SharedLibrary& library) {
  const KILN_FUNCTION(nvrtcVersion);
  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  return 1000 * major + 10 * minor;
}

bool is_supported_version(const SharedLibrary& library) { return get_nvrtc_version(library) >= kMinNvrtcVersion; }

struct NvrtcApi {
  SharedLibrary library = open_toolkit_library("nvrtc", is_supported_version);
  KILN_FUNCTION(nvrtcGetErrorString);
  KILN_FUNCTION(nvrtcGetNumSupportedArchs);
  KILN_FUNCTION(nvrtcGetSupportedArchs);
  KILN_FUNCTION(nvrtcCreateProgram);
  KILN_FUNCTION(nvrtcDestroyProgram);
  KILN_FUNCTION(nvrtcCompileProgram);
  KILN_FUNCTION(nvrtcGetProgramLogSize);
  KILN_FUNCTION(nvrtcGetProgramLog);
  KILN_FUNCTION(nvrtcGetCUBINSize);
  KILN_FUNCTION(nvrtcGetCUBIN);
  KILN_FUNCTION(nvrtcGetPTXSize);
  KILN_FUNCTION(nvrtcGetPTX);
  NvrtcInfo info{library.get_path()};

  NvrtcApi() {
    info.version = get_nvrtc_version(library);
    int architecture_count = 0;
    nvrtcGetNumSupportedArchs(&architecture_count);
    info.architectures.resize(architecture_count);
    nvrtcGetSupportedArchs(info.architectures.data());
    // Preload the builtins library: NVRTC opens it by file name and does not search its own directory.
    const fs::path builtins_path =
        info.path.parent_path() / ("libnvrtc-builtins.so." + format_cuda_version(info.version));
    if (fs::exists(builtins_path)) SharedLibrary{builtins_path};
  }
};

const NvrtcApi& get_nvrtc_api() {
  static const NvrtcApi api;
  return api;
}

/// Prepends a #line directive, so that diagnostics and profilers refer to `source.origin`.
std::string prepend_line_directive(const Source& source) {
  std::string escaped_path;
  for (const char character : source.origin) {
    const bool is_unescaped = character != '"' && character != '\\' && character != '\n';
    escaped_path += is_unescaped ? std::string(1, character) : fmt::format("\\{:03o}", static_cast<int>(character));
  }
  return fmt::format("#line 1 \"{}\"\n{}\n", escaped_path, source.text);
}

std::vector<const char*> to_c_strings(const std::vector<std::string>& strings) {
  std::vector<const char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(text.c_str());
  return pointers;
}

}  // namespace

const NvrtcInfo& get_nvrtc_info() { return get_nvrtc_api().info; }

int select_architecture(int sm, const NvrtcInfo& nvrtc) {
  int best_sm = 0;
  for (const int supported_sm : nvrtc.architectures) {
    if (supported_sm / 10 == sm / 10 && supported_sm <= sm) best_sm = std::max(best_sm, supported_sm);
  }
  if (best_sm > 0) return best_sm;
  throw_invalid_input("sm_{} is not a target of NVRTC {} (driver: {}), which compiles for sm_{}; {}", sm,
                      format_cuda_version(nvrtc.version),
                      get_driver_version() ? "CUDA " + format_cuda_version(*get_driver_version()) : "none",
                      fmt::join(nvrtc.architectures, ", sm_"),
                      sm > nvrtc.architectures.front()
                          ? "a newer GPU requires a newer NVRTC"
                          : "NVRTC 12 supports sm_50 and later; older GPUs require --device cpu");
}

NvrtcOutput run_nvrtc(const std::vector<const Source*>& files, std::vector<std::string> options) {
  const NvrtcApi& api = get_nvrtc_api();
  // Disable NVRTC's cache, which initializes the driver and omits the ptxas log on a hit.
  if (api.info.version >= 12090) options.emplace_back("--no-cache");
  std::vector<std::string> texts;
  std::vector<std::string> paths;
  for (const Source* file : files) {
    texts.push_back(prepend_line_directive(*file));
    paths.push_back(file->path);
  }

  nvrtcProgram program = nullptr;
  api.nvrtcCreateProgram(&program, texts[0].c_str(), paths[0].c_str(), static_cast<int>(files.size() - 1),
                         to_c_strings(texts).data() + 1, to_c_strings(paths).data() + 1);
  const std::shared_ptr<nvrtcProgram> program_guard(&program, api.nvrtcDestroyProgram.unchecked);
  const nvrtcResult status =
      api.nvrtcCompileProgram.unchecked(program, static_cast<int>(options.size()), to_c_strings(options).data());
  const auto read_output = [&](const auto& get_size, const auto& get_data) {
    size_t size = 0;
    get_size(program, &size);
    std::string bytes(size, '\0');
    get_data(program, bytes.data());
    return bytes;
  };
  const auto trim_end = [](std::string text) {
    return text.erase(text.find_last_not_of(std::string_view("\0\n", 2)) + 1);
  };

  const std::string log = trim_end(read_output(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog));
  if (status == NVRTC_ERROR_COMPILATION) throw_invalid_input("{} does not compile:\n{}", files[0]->origin, log);
  if (status != NVRTC_SUCCESS)
    throw_runtime_error("{}: {}\n{}", files[0]->origin, api.nvrtcGetErrorString.unchecked(status), log);
  return {.cubin = read_output(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN),
          .ptx = trim_end(read_output(api.nvrtcGetPTXSize, api.nvrtcGetPTX)) + '\n',
          .log = log};
}

}  // namespace kiln::cuda
