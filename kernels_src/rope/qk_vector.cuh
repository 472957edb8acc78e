// One head's query or key vector, distributed over the registers of kLanesPerHead lanes. Both elements of a RoPE pair
// (i, i + HEAD_DIM / 2) are in the same lane. The grid covers the 2 * NUM_HEADS query and key vectors in each of the
// ROW_COUNT rows of a packed qkv tensor.
#pragma once

#include "common/reduce.cuh"
#include "rope/rope.cuh"

namespace kiln {

constexpr int round_up_to_power_of_two(int value) {
  return value <= 1 ? 1 : 2 * round_up_to_power_of_two((value + 1) / 2);
}

template <int kThreads>
struct QkVector {
  static constexpr int kHalfHeadDim = HEAD_DIM / 2;
  static constexpr int kVectorSize = get_vector_size(kHalfHeadDim);
  static constexpr int kLanesPerHead = minimum(32, round_up_to_power_of_two(kHalfHeadDim / kVectorSize));
  static constexpr int kLoadsPerHalf = ceil_div(kHalfHeadDim / kVectorSize, kLanesPerHead);
  static constexpr i64 kQkVectorCount = i64{ROW_COUNT} * 2 * NUM_HEADS;
  static constexpr LaunchConfig kLaunchConfig{.block_count = ceil_div(kQkVectorCount * kLanesPerHead, kThreads),
                                              .threads_per_block = kThreads,
                                              .use_pdl = true};

  FloatVector<kVectorSize> halves[kLoadsPerHalf][2];

  /// Out-of-bounds lanes hold zeros and do not exit, because they take part in the warp shuffles.
  static bool is_in_bounds() { return get_global_thread_index<kThreads>() / kLanesPerHead < kQkVectorCount; }
  static i64 get_index() { return is_in_bounds() ? get_global_thread_index<kThreads>() / kLanesPerHead : 0; }
  static i64 get_row() { return get_index() / (2 * NUM_HEADS); }
  static int get_first_pair(int load_index) {
    return (load_index * kLanesPerHead + threadIdx.x % kLanesPerHead) * kVectorSize;
  }

  explicit QkVector(const Element* qkv) {
    for_each_vector(
        [&](FloatVector<kVectorSize>& values, i64 offset) { values = load_elements<kVectorSize>(qkv + offset); });
  }

  void store_to_gmem(Element* qkv) {
    for_each_vector([&](FloatVector<kVectorSize>& values, i64 offset) { store_elements(qkv + offset, values); });
  }

  float& operator[](int i) { return halves[i / (2 * kVectorSize)][i / kVectorSize % 2][i % kVectorSize]; }

  template <class Visitor>
  static __forceinline__ void for_each(Visitor visitor) {
#pragma unroll
    for (int i = 0; i < 2 * kVectorSize * kLoadsPerHalf; ++i) visitor(i);
  }

  /// Returns dot(*this, other) / HEAD_DIM.
  float compute_mean_dot(QkVector& other) {
    float sum = 0;
    for_each([&](int i) { sum += (*this)[i] * other[i]; });
    return warp_reduce<kLanesPerHead>(sum) * (1.0F / HEAD_DIM);
  }

  template <RopeDirection kDirection>
  __forceinline__ void apply_rope(int position) {
#pragma unroll
    for (int i = 0; i < kVectorSize * kLoadsPerHalf; ++i) {
      auto& [first_half, second_half] = halves[i / kVectorSize];
      if (get_first_pair(i / kVectorSize) < kHalfHeadDim)
        rotate_pair<kDirection>(first_half[i % kVectorSize], second_half[i % kVectorSize], position,
                                get_first_pair(i / kVectorSize) + i % kVectorSize);
    }
  }

 private:
  template <class Visitor>
  __forceinline__ void for_each_vector(Visitor visitor) {
    const i64 base_offset = (get_index() + get_row() * NUM_HEADS) * HEAD_DIM;
#pragma unroll
    for (int i = 0; i < 2 * kLoadsPerHalf; ++i) {
      if (is_in_bounds() && get_first_pair(i / 2) < kHalfHeadDim)
        visitor(halves[i / 2][i % 2], base_offset + i % 2 * kHalfHeadDim + get_first_pair(i / 2));
    }
  }
};

}  // namespace kiln
