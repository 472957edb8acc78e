// Common code of the SIMT attention kernels, which use no tensor cores and support fp32, any HEAD_DIM and any GPU.
// A group of kLanesPerRow lanes processes one outer-loop position and keeps its rows in registers. The rows of the
// inner loop are staged in shared memory, where all groups read the same row (a broadcast).
#pragma once

#include "attention/qkv_layout.cuh"

namespace kiln {

/// The smallest power of two that leaves at most 16 elements per lane.
constexpr int compute_lanes_per_row(int head_dim) {
  return head_dim <= 16 ? 1 : 2 * compute_lanes_per_row((head_dim + 1) / 2);
}

constexpr int kThreads = 128;
constexpr int kLanesPerRow = minimum(compute_lanes_per_row(HEAD_DIM), 32);
constexpr int kElementsPerLane = round_up(ceil_div(HEAD_DIM, kLanesPerRow), 4);
constexpr int kBlockRows = kThreads / kLanesPerRow;
constexpr int kTileRows = minimum(32, 4096 / (kLanesPerRow * kElementsPerLane));

struct alignas(16) SimtSmemTile {
  float rows[kTileRows][kLanesPerRow * kElementsPerLane];

  /// Block-wide load. Positions at or beyond SEQ_LEN and columns at or beyond HEAD_DIM are zero-filled.
  template <int kStride>
  void load_from_gmem(const Element* head_base, int first_position) {
    for (int i = threadIdx.x; i < kTileRows * kLanesPerRow * kElementsPerLane; i += kThreads) {
      const int row = i / (kLanesPerRow * kElementsPerLane), column = i % (kLanesPerRow * kElementsPerLane);
      const bool in_bounds = first_position + row < SEQ_LEN && column < HEAD_DIM;
      rows[row][column] =
          in_bounds ? load_elements<1>(head_base + static_cast<i64>(first_position + row) * kStride + column)[0] : 0;
    }
  }
};

/// One lane's elements of a HEAD_DIM-element row. Vectors of 4 columns are assigned round-robin to the group's lanes.
struct RowFragment : FloatVector<kElementsPerLane> {
  static int get_column(int i) { return (i / 4 * kLanesPerRow + threadIdx.x % kLanesPerRow) * 4 + i % 4; }

  template <int kStride>
  static RowFragment load_from_gmem(const Element* head_base, int position) {
    RowFragment fragment;
#pragma unroll
    for (int i = 0; i < kElementsPerLane; ++i) {
      if (position < SEQ_LEN && get_column(i) < HEAD_DIM) {
        fragment[i] = load_elements<1>(head_base + static_cast<i64>(position) * kStride + get_column(i))[0];
      }
    }
    return fragment;
  }

  static RowFragment load_from_smem(const SimtSmemTile& tile, int row) {
    RowFragment fragment;
#pragma unroll
    for (int i = 0; i < kElementsPerLane; i += 4) {
      const auto loaded = load_elements<4>(&tile.rows[row][get_column(i)]);
#pragma unroll
      for (int j = 0; j < 4; ++j) fragment[i + j] = loaded[j];
    }
    return fragment;
  }

  template <int kStride>
  void store_to_gmem(Element* head_base, int position, float scale) const {
#pragma unroll
    for (int i = 0; i < kElementsPerLane; ++i) {
      if (position < SEQ_LEN && get_column(i) < HEAD_DIM) {
        store_elements(head_base + static_cast<i64>(position) * kStride + get_column(i),
                       FloatVector<1>{values[i] * scale});
      }
    }
  }

  /// Dot product of the full rows. All 32 lanes of the warp must call this, because it uses shuffles.
  float compute_dot(const RowFragment& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kElementsPerLane; ++i) sum += values[i] * other[i];
    return warp_reduce<kLanesPerRow>(sum);
  }

  void add_scaled(float scale, const RowFragment& other) {
#pragma unroll
    for (int i = 0; i < kElementsPerLane; ++i) values[i] += scale * other[i];
  }
};

/// Calls visitor(position, row_a, row_b) for positions [begin, end) of one head of two tensors. All threads of the
/// block must call this with the same range.
template <int kStrideA, int kStrideB, class Visitor>
__forceinline__ void for_each_row_pair(const Element* head_base_a, const Element* head_base_b, int begin, int end,
                                       Visitor visitor) {
  __shared__ SimtSmemTile tile_a, tile_b;
  for (int first_position = begin; first_position < end; first_position += kTileRows) {
    __syncthreads();  // every thread has finished reading the previous tiles
    tile_a.load_from_gmem<kStrideA>(head_base_a, first_position);
    tile_b.load_from_gmem<kStrideB>(head_base_b, first_position);
    __syncthreads();  // both tiles are completely written
    const int row_count = minimum(kTileRows, end - first_position);
#pragma unroll 2
    for (int row = 0; row < row_count; ++row)
      visitor(first_position + row, RowFragment::load_from_smem(tile_a, row), RowFragment::load_from_smem(tile_b, row));
  }
}

}  // namespace kiln
