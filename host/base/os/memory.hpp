// Allocation and copying of large host buffers.
#pragma once

#include <memory>
#include <span>

namespace kiln {

/// Allocates zeroed memory, in transparent huge pages if available. They speed up first touch, pinning and disk I/O.
std::shared_ptr<std::byte> allocate_pages(size_t bytes);

/// Copies with all cores if `source` is larger than 2 MiB, because one core cannot saturate the memory bandwidth.
void copy_bytes(std::span<const std::byte> source, std::byte* destination);

}  // namespace kiln
