#pragma once

#include <memory>
#include <string>
#include <string_view>

struct XXH3_state_s;

namespace kiln {

/// Returns the 128-bit XXH3 hash of `bytes` as 32 hexadecimal digits.
std::string compute_hash(std::string_view bytes);

/// Streaming form of compute_hash, for input that arrives in chunks.
class IncrementalHasher {
 public:
  IncrementalHasher();

  void update(std::string_view bytes);
  [[nodiscard]] std::string get_hex_digest() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace kiln
