// Locates and loads NVIDIA's libraries at run time, so that the binary also starts on machines without them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/os/files.hpp"
#include "base/os/shared_library.hpp"

namespace kiln::cuda {

constexpr int kMinNvrtcVersion = 12030;  // the first version with __builtin_bit_cast

using LibraryPredicate = std::function<bool(const SharedLibrary&)>;

/// Returns the directories to search for CUDA libraries, in order. An empty path means the dynamic loader's search
/// path.
std::vector<fs::path> get_library_search_paths();

/// Loads the first `file_name` in get_library_search_paths(). On failure, the error lists the directories searched.
SharedLibrary open_library(const std::string& file_name);

/// Loads `lib<name>.so.<major>` for the latest CUDA major version that the driver, if present, supports.
/// On failure, the error includes the command that installs NVRTC and cuBLASLt.
SharedLibrary open_toolkit_library(const std::string& name, const LibraryPredicate& is_usable = {});

std::string format_nccl_install_command();

/// Like SharedLibrary::get_symbol, but the error also gives the minimum CUDA version.
void* get_cuda_symbol(const SharedLibrary& library, const char* name);

/// A function loaded from a shared library. operator() passes the result to the `check_status` overload for its status
/// type, which throws on failure. `unchecked` is the raw function pointer.
template <class Signature>
struct LibraryFunction;

template <class Status, class... Parameters>
struct LibraryFunction<Status(Parameters...)> {
  const char* name;
  Status (*unchecked)(Parameters...);

  LibraryFunction(const SharedLibrary& library, const char* symbol)
      : name(symbol), unchecked(reinterpret_cast<Status (*)(Parameters...)>(get_cuda_symbol(library, symbol))) {}

  void operator()(Parameters... arguments) const { check_status(unchecked(arguments...), *this); }
};

}  // namespace kiln::cuda

// NVIDIA's headers map function names to versioned ones, such as cuMemAlloc to cuMemAlloc_v2. The extra macro level
// expands the name before it is stringified, so the loaded symbol always matches the prototype in the header.
#define KILN_STRINGIFY(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a member
#define KILN_FUNCTION(name) \
  LibraryFunction<decltype(::name)> name { library, KILN_STRINGIFY(name) }
// NOLINTEND(bugprone-macro-parentheses)
