#pragma once

#include <optional>
#include <string_view>

namespace kiln::cuda {

/// Returns the bytes of a function or an initialized variable in a cubin produced by NVRTC. Does not require a GPU.
std::optional<std::string_view> find_symbol(std::string_view cubin, std::string_view name);

}  // namespace kiln::cuda
