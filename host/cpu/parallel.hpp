// Threading and SIMD dispatch for the CPU variants. The binary targets baseline x86-64. Each loop body passed to
// parallel_for is also compiled for AVX2 and AVX-512, and the version is selected at run time.
#pragma once

#include <algorithm>
#include <cmath>
#include <string_view>

#include "abi/common.h"

#if defined(__x86_64__) && !defined(__clang__)
// glibc's libmvec has SIMD versions of these functions, but <cmath> declares them only under -ffast-math.
extern "C" {
__attribute__((simd("notinbranch"))) float expf(float) noexcept;
__attribute__((simd("notinbranch"))) float erff(float) noexcept;
__attribute__((simd("notinbranch"))) float log1pf(float) noexcept;
}
#endif

namespace kiln::cpu {

#ifdef __x86_64__
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
inline bool has_avx512() {
  return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma")]] void call_avx2(Body body, i64 i) {
  body(i);
}

template <class Body>
[[gnu::flatten, gnu::target("avx2,fma,avx512f,avx512vl,avx512dq,avx512bw")]] void call_avx512(Body body, i64 i) {
  body(i);
}

inline std::string_view get_simd_isa_name() {
  if (has_avx512()) return "AVX-512";
  return has_avx2() ? "AVX2" : "SSE2";
}

template <class Body>
void dispatch_simd(const Body& body, i64 i) {
  if (has_avx512()) return call_avx512(body, i);
  if (has_avx2()) return call_avx2(body, i);
  body(i);
}
#else
inline std::string_view get_simd_isa_name() { return "baseline vectors"; }

template <class Body>
void dispatch_simd(const Body& body, i64 i) {
  body(i);
}
#endif

template <class Body>
void parallel_for(i64 iteration_count, const Body& body) {
#pragma omp parallel for schedule(static) if (iteration_count > 1)
  for (i64 i = 0; i < iteration_count; ++i) dispatch_simd(body, i);
}

/// Calls body(block_index, begin, end) in parallel for consecutive ranges of `block_size` iterations. The ranges do not
/// depend on the thread count, so neither do per-block sums.
template <class Body>
void parallel_for_blocks(i64 iteration_count, i64 block_size, const Body& body) {
  parallel_for(ceil_div(iteration_count, block_size), [=](i64 block_index) {
    body(block_index, block_index * block_size, std::min(iteration_count, (block_index + 1) * block_size));
  });
}

}  // namespace kiln::cpu
