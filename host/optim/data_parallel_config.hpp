#pragma once

#include <array>
#include <string_view>

#include "abi/common.h"

namespace kiln {

/// The data type in which gradients are sent between ranks.
enum class GradientReduceDType { fp32, bf16, one_bit };

constexpr std::array<std::string_view, 3> kGradientReduceDTypeNames = {"fp32", "bf16", "1bit"};

constexpr std::string_view get_name(GradientReduceDType reduce_dtype) {
  return kGradientReduceDTypeNames[static_cast<size_t>(reduce_dtype)];
}

/// Data-parallel training settings of one rank.
struct DataParallelConfig {
  i64 rank = 0;
  i64 world_size = 1;
  GradientReduceDType reduce_dtype = GradientReduceDType::fp32;
  double bucket_mib = 32;  // larger buckets use bandwidth better, but the last bucket overlaps no computation

  [[nodiscard]] bool uses_compression() const { return world_size > 1 && reduce_dtype == GradientReduceDType::one_bit; }

  /// Returns whether optimizer state is sharded (ZeRO-1). With 1-bit compression every rank updates all weights,
  /// because an all-gather of the weights would send many times more bytes than the compressed gradients.
  [[nodiscard]] bool is_sharded() const { return world_size > 1 && !uses_compression(); }
};

}  // namespace kiln
