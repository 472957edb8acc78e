// Stores the row-major and transposed FP8 copies of a [ROW_COUNT, COLUMN_COUNT] matrix from a row-wise kernel. A block
// stages 32 rows in shared memory, so that each column is written as one full 32-byte sector of the transposed copy.
#pragma once

#include "common/fp8.cuh"

namespace kiln {

template <int kColumns, int kThreads>
class Fp8TileWriter {
  /// The row stride is an odd multiple of 16 bytes, so the 8 rows of an ldmatrix have no bank conflicts.
  using SmemBuffer = u8[kFp8RowAlignment][round_up(kColumns, 32) + 16];

 public:
  static constexpr int kSmemBytes = FP8_FORMAT ? sizeof(SmemBuffer) : 0;

  explicit Fp8TileWriter(const Fp8Output& output) : output_(output), quantizer_(output.scale) {}

  /// Quantizes 8 values into the tile. Every row of the tile must be written, out-of-bounds rows with zeros.
  void write_vector(int row, int column, const FloatVector<8>& values) {
    *reinterpret_cast<uint2*>(get_smem_pointer(row, column)) = {quantizer_(values[0], values[1], values[2], values[3]),
                                                                quantizer_(values[4], values[5], values[6], values[7])};
  }

  /// Writes the tile to both copies in global memory and publishes its amax. All threads of the block must call this.
  __forceinline__ void store_tile(i64 first_row, int first_column = 0) {
    constexpr int kGroupsPerRow = kColumns / kFp8InterleaveSize;
    const int group_count = COLUMN_COUNT % kColumns == 0
                                ? kGroupsPerRow
                                : minimum(kGroupsPerRow, (COLUMN_COUNT - first_column) / kFp8InterleaveSize);
    __syncthreads();  // all rows of the tile are in shared memory
    // Row-major copy: permute each group of 16 values into the interleaved order of abi/fp8.h.
    for (int index = threadIdx.x; index < kFp8RowAlignment * kGroupsPerRow; index += kThreads) {
      const int row = index / kGroupsPerRow;
      const int column = index % kGroupsPerRow * kFp8InterleaveSize;
      if (first_row + row >= ROW_COUNT || index % kGroupsPerRow >= group_count) continue;
      const uint4 words = *reinterpret_cast<const uint4*>(get_smem_pointer(row, column));
      *reinterpret_cast<uint4*>(output_.row_major + (first_row + row) * COLUMN_COUNT + first_column + column) = {
          __byte_perm(words.x, words.z, 0x5140), __byte_perm(words.x, words.z, 0x7362),
          __byte_perm(words.y, words.w, 0x5140), __byte_perm(words.y, words.w, 0x7362)};
    }
    // Transposed copy: ldmatrix.trans gives each lane 2 columns of the 8 rows that the interleaved order stores from
    // offset 8 * (lane % 4).
    constexpr i64 kTransposedStride = round_up(ROW_COUNT, kFp8RowAlignment);
    const int lane = get_lane_id();
    const int row = lane / 8 + lane / 2 % 2 * 4 + lane % 2 * 8 + lane / 4 % 2 * 16;
    for (int group = threadIdx.x / 32; group < group_count; group += kThreads / 32) {
      u32 words[4];
      ldmatrix_x4<true>(words, reinterpret_cast<const bf16*>(get_smem_pointer(row, group * kFp8InterleaveSize)));
      u8* const destination = output_.transposed +
                              (first_column + group * kFp8InterleaveSize + lane / 4 * 2) * kTransposedStride +
                              first_row + lane % 4 * 8;
      *reinterpret_cast<uint2*>(destination) = {__byte_perm(words[0], words[1], 0x6420),
                                                __byte_perm(words[2], words[3], 0x6420)};
      *reinterpret_cast<uint2*>(destination + kTransposedStride) = {__byte_perm(words[0], words[1], 0x7531),
                                                                    __byte_perm(words[2], words[3], 0x7531)};
    }
    quantizer_.publish_amax(output_.scale);
  }

 private:
  /// Rows are permuted so that those of one 8x8 ldmatrix matrix, whose indices differ by 4, are adjacent.
  static u8* get_smem_pointer(int row, int column) {
    return &get_dynamic_smem<SmemBuffer>()[row % 4 * 8 + row / 4][column];
  }

  Fp8Output output_;
  Fp8Quantizer quantizer_;
};

}  // namespace kiln
