#include "base/hash.hpp"

#include <fmt/format.h>
#include <xxhash.h>

namespace kiln {
namespace {

std::string format_hash(XXH128_hash_t hash) { return fmt::format("{:016x}{:016x}", hash.high64, hash.low64); }

}  // namespace

std::string compute_hash(std::string_view bytes) { return format_hash(XXH3_128bits(bytes.data(), bytes.size())); }

IncrementalHasher::IncrementalHasher() : state_(XXH3_createState(), XXH3_freeState) {
  XXH3_128bits_reset(state_.get());
}

void IncrementalHasher::update(std::string_view bytes) {
  XXH3_128bits_update(state_.get(), bytes.data(), bytes.size());
}

std::string IncrementalHasher::get_hex_digest() const { return format_hash(XXH3_128bits_digest(state_.get())); }

}  // namespace kiln
