#pragma once

#include "graph/backend.hpp"

namespace kiln::cpu {

constexpr std::string_view kDeviceName = "the CPU";

/// Name of the variant that runs the op's reference implementation.
constexpr std::string_view kReferenceVariant = "reference";
constexpr std::string_view kSimdVariant = "simd";

/// Lists the CPU variants of `op` in priority order, each with its unsupported reason and workspace size.
std::vector<VariantSupport> query_variant_support(const Op& op);

/// Runs the SIMD variant of `op` if it has one, otherwise its reference implementation.
void run_default_variant(const Op& op, const BufferTable& memory);

/// Multithreaded memset.
void fill_bytes(std::byte* destination, unsigned char value, i64 byte_count);

/// Returns the thread count, the SIMD instruction set and the OpenBLAS core name.
std::string format_cpu_info();

std::unique_ptr<Backend> make_backend(CollectiveTransport* transport = nullptr);

}  // namespace kiln::cpu
