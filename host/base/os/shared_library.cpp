#include "base/os/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

#include "base/error.hpp"

namespace kiln {

SharedLibrary::SharedLibrary(const fs::path& name) {
  const std::optional<SharedLibrary> library = try_load(name);
  if (!library) throw_runtime_error("{}", dlerror());
  handle_ = library->handle_;
}

std::optional<SharedLibrary> SharedLibrary::try_load(const fs::path& name) {
  SharedLibrary library;
  library.handle_ = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL);
  return library.handle_ != nullptr ? std::optional(library) : std::nullopt;
}

void* SharedLibrary::get_symbol(const char* name) const {
  void* const address = dlsym(handle_, name);
  if (address == nullptr) throw_runtime_error("{} has no symbol {}", get_path().string(), name);
  return address;
}

fs::path SharedLibrary::get_path() const {
  link_map* map = nullptr;
  dlinfo(handle_, RTLD_DI_LINKMAP, &map);
  return map->l_name;
}

void SharedLibrary::unload() const { dlclose(handle_); }

}  // namespace kiln
