#pragma once

#include <span>
#include <string_view>

namespace kiln {

/// A file embedded in the executable. embed/resources.cmake generates the functions below.
struct Resource {
  std::string_view path;
  std::string_view text;
};

std::span<const Resource> get_embedded_kernels();
std::span<const Resource> get_embedded_presets();
std::span<const Resource> get_embedded_corpus();

}  // namespace kiln
