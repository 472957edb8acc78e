#include "runtime/length_buckets.hpp"

#include <algorithm>
#include <bit>

namespace kiln {
namespace {

i64 round_up_to_power_of_two(i64 value) { return static_cast<i64>(std::bit_ceil(static_cast<u64>(value))); }

}  // namespace

i64 get_bucket_length(i64 length, i64 max_seq_len, const Device& device) {
  constexpr i64 kMinGpuBucketLength = 64;
  const i64 power_of_two = round_up_to_power_of_two(length);
  return std::min(max_seq_len, device.is_gpu() ? std::max(power_of_two, kMinGpuBucketLength)
                                               : round_up(length, ceil_div(power_of_two, 16)));
}

std::vector<MicroBatchConfig> make_bucket_shapes(std::span<const i64> lengths, i64 max_seq_len, i64 max_batch_size,
                                                 const Device& device) {
  std::map<i64, i64> counts_by_bucket;
  for (const i64 length : lengths) ++counts_by_bucket[get_bucket_length(length, max_seq_len, device)];
  std::vector<MicroBatchConfig> shapes;
  for (const auto& [seq_len, sequence_count] : counts_by_bucket) {
    const i64 requested_batch_size = device.is_gpu() ? round_up_to_power_of_two(sequence_count) : sequence_count;
    shapes.push_back({std::min({requested_batch_size, max_batch_size, get_saturating_batch_size(seq_len, device)}),
                      seq_len, device.precision});
  }
  return shapes;
}

i64 get_saturating_batch_size(i64 seq_len, const Device& device) {
  return std::max<i64>((device.is_gpu() ? 16384 : 512) / seq_len, 1);
}

}  // namespace kiln
