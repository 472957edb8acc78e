#pragma once

#include "abi/common.h"

namespace kiln {

/// Prefetches `element_count` elements into L2 with one bulk request; call it from a single thread. A no-op before
/// sm_90, where there is no programmatic dependent launch and so no wait to overlap with.
template <class T>
inline void prefetch_l2(const T* source, i64 element_count) {
#if __CUDA_ARCH__ >= 900
  const u64 begin = (reinterpret_cast<u64>(source) + 15) & ~15UL,
            end = reinterpret_cast<u64>(source + element_count) & ~15UL;
  if (begin < end) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(begin), "r"(u32(end - begin)));
#endif
}

}  // namespace kiln
