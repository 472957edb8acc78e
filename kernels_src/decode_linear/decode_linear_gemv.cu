// decode_linear as a GEMV, for bf16 and GEMM_M = 1. decode_linear.cuh gives the formula, shapes and constants.
// The kernel uses few registers and less than half of an SM's shared memory, so that the next kernel can be resident
// and load its weights concurrently. DRAM is then never idle during a launch.
//
// One block computes a contiguous range of output columns. For GEMM_K > 2048, each weight row is split into segments.
// Each warp keeps one segment of x in registers, as 8-element vectors interleaved across its lanes, and streams the
// matching weight segments through its own shared memory stages.
#include "abi/decode_linear.h"
#include "common/sm90/tma.cuh"
#include "decode_linear/weight_vectors.cuh"

using namespace kiln;

constexpr int kWarps = 8;          // tune: 8 16
constexpr int kPipelineKib = 104;  // tune: 54 104 200
constexpr int kMaxSegmentsPerStage = 4;

constexpr int kThreads = 32 * kWarps;
constexpr int kBlocks = minimum(SM_COUNT, GEMM_N);
constexpr int kMaxColumnsPerBlock = ceil_div(GEMM_N, kBlocks);
constexpr int kSegmentsPerRow = GEMM_K > 2048 ? 4 : 1;
constexpr int kVectorsPerSegment = GEMM_K / kSegmentsPerRow / 8;
constexpr int kVectorsPerLane = ceil_div(kVectorsPerSegment, 32);
constexpr int kOutputsPerThread = ceil_div(kMaxColumnsPerBlock, kThreads);

using Segment = WeightVector[kVectorsPerSegment];

constexpr int kSegmentsPerWarp = ceil_div(kMaxColumnsPerBlock * kSegmentsPerRow, kWarps);
constexpr int kSmemSegmentsPerWarp =
    maximum(1, 1024 * minimum(kPipelineKib, MAX_SMEM_KIB - 16) / (kWarps * sizeof(Segment)));
constexpr int kSegmentsPerStage =
    minimum(kMaxSegmentsPerStage,
            kSegmentsPerWarp <= kSmemSegmentsPerWarp ? kSegmentsPerWarp : maximum(1, kSmemSegmentsPerWarp / 2));
constexpr int kIterations = ceil_div(kSegmentsPerWarp, kSegmentsPerStage);
constexpr int kStages = minimum(kIterations, kSmemSegmentsPerWarp / kSegmentsPerStage);
using WarpStages = Segment[kStages][kSegmentsPerStage];

extern "C" __device__ const LaunchConfig launch_config{.block_count = kBlocks,
                                                       .threads_per_block = kThreads,
                                                       .smem_bytes = kWarps * sizeof(WarpStages),
                                                       .use_pdl = true,
                                                       .prefer_max_smem = true};

inline int get_first_column(int block_index) { return static_cast<i64>(block_index) * GEMM_N / kBlocks; }

/// Calls visitor(i, vector_index) for each of this lane's vectors of a segment.
template <class Visitor>
__forceinline__ void for_each_lane_vector(Visitor visitor) {
#pragma unroll
  for (int i = 0; i < kVectorsPerLane; ++i) {
    if (const int vector_index = 32 * i + get_lane_id();
        32 * (i + 1) <= kVectorsPerSegment || vector_index < kVectorsPerSegment)
      visitor(i, vector_index);
  }
}

/// Normalizes x with the whole block, one vector per thread. The constructor loads the norm's weight and bias.
class BlockNorm {
 public:
  explicit BlockNorm(const DecodeLinearArgs& args) {
    if (!HAS_NORM || !has_vector()) return;
    weight_ = load_elements<8>(args.norm_weight + 8 * threadIdx.x);
    if constexpr (HAS_NORM_BIAS) bias_ = load_elements<8>(args.norm_bias + 8 * threadIdx.x);
  }

  /// Returns a pointer to norm(x) in shared memory.
  [[nodiscard]] __forceinline__ const Bf16Vector* normalize(const DecodeLinearArgs& args) const {
    __shared__ Bf16Vector result[HAS_NORM ? kVectorsPerSegment : 1];
    auto x = has_vector() ? load_elements<8>(args.x + 8 * threadIdx.x) : FloatVector<8>{};
    RowMoments thread_moments;
#pragma unroll
    for (const float value : x.values) thread_moments.add(value);
    const FloatVector<2> row_moments =
        block_reduce<kThreads>(FloatVector<2>{thread_moments.sum, thread_moments.square_sum});
    const RowNormalizer normalizer({row_moments[0], row_moments[1]}, args.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = normalizer(x[i], weight_[i], bias_[i]);
    if (has_vector()) store_elements(reinterpret_cast<bf16*>(&result[threadIdx.x]), x);
    __syncthreads();  // result is visible to the block
    return result;
  }

 private:
  static bool has_vector() { return threadIdx.x < kVectorsPerSegment; }

  FloatVector<8> weight_, bias_;
};

/// Returns dot(segment, x) to lane 0. The vectors of four lanes form one row of MMA operand A and one
/// column of operand B, so the partial sums are on the diagonal. The two halves of a vector use separate MMA rows.
__forceinline__ float dot(const Bf16Vector (&x)[kVectorsPerLane], const Segment& segment) {
  Bf16Vector weights[kVectorsPerLane] = {};
  for_each_lane_vector([&](int i, int vector_index) { weights[i] = to_bf16_vector(segment[vector_index]); });
  float top_accumulator[4] = {}, bottom_accumulator[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorsPerLane; ++i) {
    const u32(&a_fragment)[4] = x[i].elements;
    mma_m16n8k16(top_accumulator, a_fragment, weights[i].elements[0], weights[i].elements[2]);
    mma_m16n8k16(bottom_accumulator, a_fragment, weights[i].elements[1], weights[i].elements[3]);
  }
  float sum = get_lane_id() / 4 % 2 == 0 ? top_accumulator[0] + bottom_accumulator[2]
                                         : top_accumulator[1] + bottom_accumulator[3];
  // The diagonal is in lanes 0, 4, 9, 13, 18, 22, 27 and 31.
  sum += __shfl_xor_sync(0xffffffffU, sum, 4);
  sum += __shfl_xor_sync(0xffffffffU, sum, 9);
  return sum + __shfl_xor_sync(0xffffffffU, sum, 18);
}

extern "C" __global__ void __launch_bounds__(kThreads, maximum(2, 24 / kWarps))
    decode_linear_gemv(const DecodeLinearArgs args) {
  extern __shared__ __align__(128) WarpStages stages[];
  __shared__ MBarrier full_barriers[kWarps][kStages];
  __shared__ float sums[kIterations * kSegmentsPerStage * kWarps];  // one per segment
  launch_dependent_grids();
  const int warp = threadIdx.x / 32;
  const int first_column = get_first_column(blockIdx.x), column_count = get_first_column(blockIdx.x + 1) - first_column;
  const auto* segments = reinterpret_cast<const Segment*>(get_weight_row(args, first_column));
  const auto get_segment_index = [&](int iteration, int i) {
    return (iteration * kSegmentsPerStage + i) * kWarps + warp;
  };
  const auto load_weights_async = [&](int iteration) {
    MBarrier& full_barrier = full_barriers[warp][iteration % kStages];
    const int segment_count =
        minimum(kSegmentsPerStage,
                maximum(0, (column_count * kSegmentsPerRow - get_segment_index(iteration, 0) + kWarps - 1) / kWarps));
    full_barrier.arrive_and_expect_tx(segment_count * sizeof(Segment));
    for (int i = 0; i < segment_count; ++i)
      cp_async_bulk(stages[warp][iteration % kStages][i], segments[get_segment_index(iteration, i)], sizeof(Segment),
                    full_barrier);
  };
  if (get_lane_id() == 0) {
    for (MBarrier& full_barrier : full_barriers[warp]) full_barrier.init(1);
    fence_barrier_init();
    for (int iteration = 0; iteration < kStages; ++iteration) load_weights_async(iteration);
  }
  __syncwarp();  // the barriers are initialized

  Epilogue<1> epilogues[kOutputsPerThread];
  const auto for_each_output = [&](auto visitor) {
#pragma unroll
    for (int output_index = 0; output_index < kOutputsPerThread; ++output_index) {
      if (const int local_column = output_index * kThreads + threadIdx.x; local_column < column_count)
        visitor(epilogues[output_index], local_column);
    }
  };
  for_each_output(
      [&](Epilogue<1>& epilogue, int local_column) { epilogue.load_parameters(args, first_column + local_column); });
  const BlockNorm norm(args);

  wait_on_dependent_grids();
  for_each_output(
      [&](Epilogue<1>& epilogue, int local_column) { epilogue.load_inputs(args, 0, first_column + local_column); });
  const Bf16Vector* inputs =
      HAS_NORM ? norm.normalize(args)
               : reinterpret_cast<const Bf16Vector*>(args.x) + warp % kSegmentsPerRow * kVectorsPerSegment;
  Bf16Vector x[kVectorsPerLane] = {};
  for_each_lane_vector([&](int i, int vector_index) { x[i] = inputs[vector_index]; });

#pragma unroll 1
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    full_barriers[warp][iteration % kStages].wait(iteration / kStages);
    float segment_sums[kSegmentsPerStage];  // entries beyond the block's last segment are never used
#pragma unroll
    for (int i = 0; i < kSegmentsPerStage; ++i) segment_sums[i] = dot(x, stages[warp][iteration % kStages][i]);
    if (get_lane_id() == 0) {  // the shuffles in dot() guarantee that all lanes have read the stage
      if (iteration + kStages < kIterations) load_weights_async(iteration + kStages);
#pragma unroll
      for (int i = 0; i < kSegmentsPerStage; ++i) sums[get_segment_index(iteration, i)] = segment_sums[i];
    }
    __syncwarp();
  }
  __syncthreads();  // all segment sums are written
  for_each_output([&](const Epilogue<1>& epilogue, int local_column) {
    FloatVector<1> sum;
#pragma unroll
    for (int i = 0; i < kSegmentsPerRow; ++i) sum[0] += sums[local_column * kSegmentsPerRow + i];
    epilogue.store_output(args, 0, first_column + local_column, sum);
  });
}
