#pragma once

#include <exception>
#include <vector>

namespace kiln {

/// Calls function(0) to function(count - 1) on all cores. After all calls finish, rethrows the exception of the failed
/// call with the smallest index, if any.
template <class Function>
void parallel_for(size_t count, const Function& function) {
  std::vector<std::exception_ptr> errors(count);
#pragma omp parallel for schedule(dynamic) if (count > 1)
  for (size_t i = 0; i < count; ++i) {
    try {
      function(i);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace kiln
