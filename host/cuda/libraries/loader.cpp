#include "cuda/libraries/loader.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include "base/error.hpp"
#include "base/text.hpp"
#include "cuda/libraries/driver.hpp"

namespace kiln::cuda {
namespace {

constexpr int kMaxCudaMajor = 13;
constexpr int kMinCudaMajor = 12;

/// Returns the directory where tools/run and the suggested pip commands install NVIDIA's wheels, one subdirectory per
/// installation.
fs::path get_wheel_directory() {
  return get_xdg_directory("XDG_DATA_HOME", ".local/share").value_or(".") / "kiln/cuda";
}

/// Returns the directories in PATH that contain `program`.
std::vector<fs::path> find_program_directories(const char* program) {
  std::vector<fs::path> directories;
  for (const fs::path directory : split_string(get_env("PATH").value_or(""), ':')) {
    std::error_code ignored;
    if (directory.is_absolute() && fs::exists(directory / program, ignored)) directories.push_back(directory);
  }
  return directories;
}

std::vector<fs::path> get_python_prefixes() {
  std::vector<fs::path> prefixes;
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const auto prefix = get_env(variable)) prefixes.emplace_back(*prefix);
  }
  for (const fs::path& directory : find_program_directories("python3")) prefixes.push_back(directory.parent_path());
  if (const auto home = get_env("HOME")) {
    prefixes.push_back(fs::path(*home) / ".local");
    prefixes.push_back(fs::path(*home) / ".pyenv/versions/*");
  }
  prefixes.emplace_back("/usr/local");
  return prefixes;
}

std::string format_search_paths() {
  std::vector<std::string> search_paths;
  for (const fs::path& directory : get_library_search_paths())
    search_paths.push_back(directory.empty() ? "the system's library path" : directory.string());
  return fmt::format("{}", fmt::join(search_paths, ", "));
}

/// Returns the latest CUDA major version that both kiln and the driver, if present, support.
int get_supported_cuda_major() {
  return std::clamp(get_driver_version().value_or(1000 * kMaxCudaMajor) / 1000, kMinCudaMajor, kMaxCudaMajor);
}

/// Returns a shell command that installs `wheels` where kiln searches for them. With --target, pip also works in an
/// externally managed Python environment.
std::string format_install_command(const std::string& directory, const std::string& wheels) {
  std::string command = get_env("KILN_CUDA_PATH") ? "unset KILN_CUDA_PATH && " : "";
  if (find_program_directories("pip3").empty() && !find_program_directories("apt-get").empty()) {
    command += fmt::format("{0}apt-get update && {0}apt-get install -y --no-install-recommends python3-pip && ",
                           geteuid() == 0 ? "" : "sudo ");
  }
  return command +
         fmt::format("pip3 install --upgrade --target '{}' {}", (get_wheel_directory() / directory).string(), wheels);
}

/// Returns the first `file_name` in get_library_search_paths() that loads and satisfies `is_usable`, if that is given.
std::optional<SharedLibrary> find_library(const std::string& file_name, const LibraryPredicate& is_usable = {}) {
  for (const fs::path& directory : get_library_search_paths()) {
    const std::optional<SharedLibrary> library = SharedLibrary::try_load(directory / file_name);
    if (!library) continue;
    if (!is_usable || is_usable(*library)) return library;
    library->unload();
  }
  return std::nullopt;
}

}  // namespace

void* get_cuda_symbol(const SharedLibrary& library, const char* name) {
  try {
    return library.get_symbol(name);
  } catch (const Error& error) {
    throw_runtime_error("{}; kiln requires CUDA {} or later", error.what(), kMinCudaMajor);
  }
}

std::vector<fs::path> get_library_search_paths() {
  std::vector<fs::path> directories;
  const auto add_matches = [&](const fs::path& pattern) {
    for (const fs::path& directory : expand_glob(pattern)) {
      if (std::count(directories.begin(), directories.end(), directory) == 0) directories.push_back(directory);
    }
  };
  const auto add_wheels = [&](const fs::path& site_packages) {
    for (const char* package : {"cu13", "cuda_nvrtc", "cublas", "nccl"})
      add_matches(site_packages / "nvidia" / package / "lib");
  };
  if (const auto override_paths = get_env("KILN_CUDA_PATH")) {
    for (const std::string& directory : split_string(*override_paths, ':')) directories.emplace_back(directory);
    return directories;
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    if (const auto root = get_env(variable)) add_matches(*root + "/lib*");
  }
  directories.emplace_back();
  add_matches("/usr/local/cuda*/lib64");
  add_matches("/opt/cuda/lib64");
  add_wheels(get_wheel_directory() / "*");
  for (const fs::path& prefix : get_python_prefixes()) add_wheels(prefix / "lib/python3*/*-packages");
  return directories;
}

SharedLibrary open_library(const std::string& file_name) {
  if (const auto library = find_library(file_name)) return *library;
  throw_runtime_error("{} was not found in {}", file_name, format_search_paths());
}

std::string format_nccl_install_command() {
  const std::string wheel = fmt::format("nvidia-nccl-cu{}", get_supported_cuda_major());
  return format_install_command(wheel, wheel);
}

SharedLibrary open_toolkit_library(const std::string& name, const LibraryPredicate& is_usable) {
  const int supported_major = get_supported_cuda_major();
  const auto format_file_name = [&](int major) { return fmt::format("lib{}.so.{}", name, major); };
  for (int major = supported_major; major >= kMinCudaMajor; --major) {
    if (const auto library = find_library(format_file_name(major), is_usable)) return *library;
  }

  // Install NVRTC and cuBLASLt together, since kiln requires both, in the versions that kiln is tested with.
  const std::string install_command =
      format_install_command(fmt::format("libraries-{}", supported_major),
                             supported_major == kMinCudaMajor ? "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12"
                                                              : "'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cublas==13.1.*'");
  if (const auto newer_library = find_library(format_file_name(kMaxCudaMajor), is_usable)) {
    throw_runtime_error("{} is for CUDA {}, but the driver supports only CUDA {}; update the driver, or run: {}",
                        newer_library->get_path().string(), kMaxCudaMajor,
                        format_cuda_version(get_driver_version().value_or(0)), install_command);
  }
  throw_runtime_error("{} was not found in {}; to install NVRTC ({} or later) and cuBLASLt, run: {}",
                      format_file_name(supported_major), format_search_paths(), format_cuda_version(kMinNvrtcVersion),
                      install_command);
}

}  // namespace kiln::cuda
