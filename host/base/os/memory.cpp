#include "base/os/memory.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "base/error.hpp"
#include "base/text.hpp"

namespace kiln {

std::shared_ptr<std::byte> allocate_pages(size_t bytes) {
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw_runtime_error("cannot allocate {} of memory", format_bytes(bytes));
  madvise(address, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(address), [bytes](std::byte* memory) { munmap(memory, bytes); }};
}

void copy_bytes(std::span<const std::byte> source, std::byte* destination) {
  constexpr size_t kBlockBytes = size_t{128} << 10;
#pragma omp parallel for if (source.size() > 16 * kBlockBytes)
  for (size_t offset = 0; offset < source.size(); offset += kBlockBytes)
    std::copy_n(&source[offset], std::min(kBlockBytes, source.size() - offset), destination + offset);
}

}  // namespace kiln
