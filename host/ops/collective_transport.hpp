#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "abi/common.h"

namespace kiln {

/// The data movement between ranks on which the reference implementation of Collective is built.
/// All ranks must make the same calls in the same order.
class CollectiveTransport {
 public:
  virtual ~CollectiveTransport() = default;

  [[nodiscard]] virtual i64 get_rank() const = 0;
  [[nodiscard]] bool is_root() const { return get_rank() == 0; }

  /// Returns every rank's `bytes` on rank 0, and an empty vector on the other ranks.
  virtual std::vector<std::string> gather(std::string_view bytes) = 0;

  /// Returns rank 0's `messages[r]` on rank r.
  virtual std::string scatter(const std::vector<std::string_view>& messages) = 0;

  /// Returns the concatenation of all ranks' `bytes`, in rank order, on every rank.
  virtual std::string all_gather_bytes(std::string_view bytes) = 0;
};

}  // namespace kiln
