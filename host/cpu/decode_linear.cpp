// Small-M GEMM that reads the weights once, in their stored layout. OpenBLAS would first pack them into panels.
#include <omp.h>

#include <array>

#include "cpu/activation.hpp"
#include "cpu/simd.hpp"
#include "cpu/variants.hpp"

namespace kiln::cpu {
namespace {

// A tile's 12 accumulators, 3 input vectors and 1 weight vector exactly fill the 16 AVX2 registers.
constexpr int kTileRows = 3;
constexpr int kTileColumns = 4;
constexpr int kLaneCount = 8;
constexpr int kCacheLineBytes = 64;
using FloatVector = float __attribute__((vector_size(kLaneCount * sizeof(float))));
// The attributes precede the type because clang ignores a reduced alignment that follows it.
using UnalignedFloatVector [[gnu::aligned(1), gnu::may_alias]] = FloatVector;
using UnalignedInt32Vector [[gnu::aligned(1), gnu::may_alias]] = i32 __attribute__((vector_size(sizeof(FloatVector))));

/// Number of weights in each 32-bit lane of a loaded vector.
template <class Weight>
constexpr int kWeightsPerLane = sizeof(i32) / sizeof(Weight);

void load_vector(FloatVector& destination, const float* weights, int /*part*/) {
  destination = *reinterpret_cast<const UnalignedFloatVector*>(weights);
}

/// Converts byte `subword_index` of each 32-bit lane to float. Uses in-lane shifts, which are fast on every ISA.
void load_vector(FloatVector& destination, const i8* weights, int subword_index) {
  destination = __builtin_convertvector(
      (*reinterpret_cast<const UnalignedInt32Vector*>(weights) << (24 - 8 * subword_index)) >> 24, FloatVector);
}

/// Permutes each row of `inputs` to match the order in which `load_vector` returns int8 weights.
void interleave_inputs(std::vector<float>& inputs, i64 k_size) {
  constexpr int kElementsPerLoad = kLaneCount * kWeightsPerLane<i8>;
  for (auto row = inputs.begin(); row != inputs.end(); row += k_size) {
    for (i64 k = 0; k + kElementsPerLoad <= k_size; k += kElementsPerLoad) {
      std::array<float, kElementsPerLoad> original;
      std::copy_n(row + k, kElementsPerLoad, original.begin());
      for (int i = 0; i < kElementsPerLoad; ++i)
        row[k + i % kWeightsPerLane<i8> * kLaneCount + i / kWeightsPerLane<i8>] = original[i];
    }
  }
}

template <class Weight>
struct DecodeGemm {
  static constexpr int kElementsPerLoad = kLaneCount * kWeightsPerLane<Weight>;
  const DecodeLinear& op;
  const BufferTable& memory;
  const float* inputs;

  /// The summation order is the same for every tile shape, so a row's result does not depend on the batch size.
  template <int kRows, int kColumns>
  void compute_tile(i64 row, i64 column) const {
    const i64 k_size = op.get_k();
    const float* x = inputs + row * k_size;
    const Weight* tile_weights = memory.get_pointer<Weight>(op.weights) + column * k_size;
    FloatVector accumulators[kRows][kColumns] = {};
    for (i64 k = 0; k + kElementsPerLoad <= k_size; k += kElementsPerLoad) {
      // Prefetch the next tile's weights: one row is too short for the hardware prefetcher to detect the stream.
      const char* prefetch_address = reinterpret_cast<const char*>(tile_weights + (k_size + k) * kColumns);
      for (size_t line_offset = 0; line_offset < kColumns * sizeof(FloatVector); line_offset += kCacheLineBytes)
        __builtin_prefetch(prefetch_address + line_offset);
#pragma GCC unroll 4
      for (int subword_index = 0; subword_index < kWeightsPerLane<Weight>; ++subword_index) {
        FloatVector values[kRows];
        for (int r = 0; r < kRows; ++r) load_vector(values[r], x + r * k_size + k + subword_index * kLaneCount, 0);
#pragma GCC unroll 4
        for (int c = 0; c < kColumns; ++c) {
          FloatVector weights;
          load_vector(weights, tile_weights + c * k_size + k, subword_index);
          for (int r = 0; r < kRows; ++r) accumulators[r][c] += values[r] * weights;
        }
      }
    }
    float* out = memory.get_pointer(op.out) + row * op.out.column_count + column;
    for (int r = 0; r < kRows; ++r) {
      for (int c = 0; c < kColumns; ++c) {
        const FloatVector s = accumulators[r][c];
        out[r * op.out.column_count + c] = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
      }
    }
  }

  /// For columns [begin, end) of `row`: adds the K remainder, then applies the scales, row offset, bias and residual.
  /// The caller applies the activation.
  void apply_epilogue(i64 row, i64 begin, i64 end) const {
    const i64 k_size = op.get_k();
    const i64 column_count = end - begin;
    const i64 out_offset = row * op.out.column_count + begin;
    float* out = memory.get_pointer(op.out) + out_offset;
    for (i64 k = k_size / kElementsPerLoad * kElementsPerLoad; k < k_size; ++k) {  // K remainder
      const Weight* tail_weights = memory.get_pointer<Weight>(op.weights) + begin * k_size + k;
      for (i64 c = 0; c < column_count; ++c) out[c] += inputs[row * k_size + k] * tail_weights[c * k_size];
    }
    const auto add_vector = [=](const float* addend) { simd_for(column_count, [=](i64 c) { out[c] += addend[c]; }); };
    if (op.scales)
      simd_for(column_count, [=, scales = memory.get_pointer(op.scales) + begin](i64 c) { out[c] *= scales[c]; });
    if (op.row_offsets)
      simd_for(column_count,
               [=, row_offset = memory.get_pointer(op.row_offsets)[row]](i64 c) { out[c] += row_offset; });
    if (op.bias) add_vector(memory.get_pointer(op.bias) + begin);
    if (op.residual) add_vector(memory.get_pointer(op.residual) + out_offset);
  }

  template <int kColumns>
  void compute_column_tile(i64 column) const {
    const i64 row_count = op.out.row_count;
    i64 row = 0;
    for (; row + kTileRows <= row_count; row += kTileRows) compute_tile<kTileRows, kColumns>(row, column);
    if (row_count - row == 2) compute_tile<2, kColumns>(row, column);
    if (row_count - row == 1) compute_tile<1, kColumns>(row, column);
  }

  void run() const {
    const i64 columns_per_thread =
        round_up(ceil_div(op.out.column_count, omp_get_max_threads()), kCacheLineBytes / sizeof(float));
    parallel_for_blocks(op.out.column_count, columns_per_thread, [this](i64 /*block*/, i64 begin, i64 end) {
      i64 column = begin;
      for (; column + kTileColumns <= end; column += kTileColumns) compute_column_tile<kTileColumns>(column);
      for (; column < end; ++column) compute_column_tile<1>(column);
      for (i64 row = 0; row < op.out.row_count; ++row) apply_epilogue(row, begin, end);
    });
  }
};

}  // namespace

void run_simd(const DecodeLinear& op, const BufferTable& memory) {
  std::vector<float> inputs = op.compute_normalized_input(memory, run_simd);
  if (op.weights.dtype == DType::i8) {
    interleave_inputs(inputs, op.get_k());
    DecodeGemm<i8>{op, memory, inputs.data()}.run();
  } else {
    DecodeGemm<float>{op, memory, inputs.data()}.run();
  }
  if (op.activation != Activation::linear) apply_activation_in_place(op.activation, op.out, {}, memory);
}

}  // namespace kiln::cpu
