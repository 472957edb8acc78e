#pragma once

#include <cstdint>
#include <cstdlib>

#include "base/error.hpp"

namespace kiln::test {

/// Aborts if `condition` is false, so that the fuzzer reports a crash.
inline void require(bool condition) {
  if (!condition) std::abort();
}

/// Calls `parse` on the input, which must succeed or throw an invalid-input Error. Any other exception is a crash.
template <class Parser>
int run_parser(const uint8_t* data, size_t size, const Parser& parse) {
  try {
    parse(std::string_view(reinterpret_cast<const char*>(data), size));
  } catch (const Error& error) {
    require(error.get_status() == Error::invalid_input);
  }
  return 0;
}

}  // namespace kiln::test
