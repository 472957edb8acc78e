// decode_linear on tensor cores (mma.sync), for bf16 and small GEMM_M. decode_linear.cuh gives the formula, shapes and
// constants. The kernel is latency-bound, so it does as much as possible before the PDL wait: the weights are copied to
// shared memory while earlier kernels are still running.
//
// One block computes kBlockRows rows and kGroupsPerBlock groups of 8 columns. Its warps split GEMM_K in chunks of 32,
// and each warp keeps its chunks of x in registers. The order of summation along K is arbitrary, so lane 4 * r + p
// holds the 8-element vector p of row r in each chunk of both x and the weights, and neither needs a shuffle. Groups
// that do not fit in one stage are processed in several iterations.
#include "abi/decode_linear.h"
#include "common/mma.cuh"
#include "decode_linear/weight_vectors.cuh"

using namespace kiln;

constexpr int kWarpsSmallK = 8;              // tune: 4 8 12
constexpr int kWarpsLargeK = 16;             // tune: 8 16
constexpr int kRowCost = 2;                  // x rows cost more than weight rows: they load after the PDL wait
constexpr int kMaxSingleIterationKib = 150;  // a block's weights up to this size are loaded in one iteration
constexpr int kIterationKib = 32;            // otherwise, the size loaded per iteration
constexpr int kPipelineKib = 104;            // total size of the stages, such that two kernels fit on one SM
constexpr int kMinStages = 2;
constexpr int kPrefetchKib = 0;  // size of the L2 prefetch of weights beyond the stages

constexpr int kChunks = GEMM_K / 32;
constexpr int kChunksPerWarp = ceil_div(kChunks, kChunks > 48 ? kWarpsLargeK : kWarpsSmallK);
constexpr int kWarps = ceil_div(kChunks, kChunksPerWarp);
constexpr int kThreads = 32 * kWarps;
constexpr int kTotalGroups = GEMM_N / 8;
constexpr int kInputRegisterBudget = kWarps > 8 ? 64 : 128;  // for x; the accumulators get half as many

constexpr int count_groups_per_block(int row_count) {
  return ceil_div(kTotalGroups, maximum(1, SM_COUNT / ceil_div(GEMM_M, row_count)));
}

/// Returns the number of rows per block that minimizes the weighted amount of x and weights that a block loads.
constexpr int select_block_rows() {
  const auto estimate_cost = [](int row_count) {
    return kRowCost * minimum(row_count, GEMM_M) + 8 * count_groups_per_block(row_count);
  };
  int best_row_count = 8;
  for (int row_count = 16; row_count <= 64 && row_count / 2 * kChunksPerWarp <= kInputRegisterBudget; row_count *= 2) {
    if (estimate_cost(row_count) < estimate_cost(best_row_count)) best_row_count = row_count;
  }
  return best_row_count;
}

constexpr int kBlockRows = select_block_rows();
constexpr int kRowGroups = kBlockRows / 8;                               // of 8 rows each
constexpr int kAccumulatorTiles = kRowGroups == 1 ? 2 : kRowGroups / 2;  // per column group
constexpr int kValidRows = minimum(kBlockRows, GEMM_M);
constexpr int kRowBlocks = ceil_div(GEMM_M, kBlockRows);
constexpr int kGroupsPerBlock = count_groups_per_block(kBlockRows);

using FloatPair = AlignedArray<float, 2>;

/// One warp's weights for one column group. After the MMAs, the warp overwrites them with its partial sums.
union WarpBuffer {
  WeightVector weights[kChunksPerWarp][32];
  FloatPair sums[kBlockRows * 4];
};

constexpr int kGroupBytes = kWarps * sizeof(WarpBuffer);
constexpr int kSmemBudgetBytes = 1024 * MAX_SMEM_KIB - 8192 - (HAS_NORM ? 8 * GEMM_K : 0);
constexpr int kMaxGroupsPerStage = maximum(1, kInputRegisterBudget / 2 / (4 * kAccumulatorTiles));
constexpr bool kSingleIteration =
    kGroupsPerBlock <= kMaxGroupsPerStage &&
    kGroupsPerBlock * kGroupBytes <= minimum(1024 * kMaxSingleIterationKib, kSmemBudgetBytes);
constexpr int kGroupsPerStage =
    kSingleIteration ? kGroupsPerBlock : maximum(1, minimum(kMaxGroupsPerStage, 1024 * kIterationKib / kGroupBytes));
constexpr int kIterations = ceil_div(kGroupsPerBlock, kGroupsPerStage);
using Stage = WarpBuffer[kGroupsPerStage][kWarps];
constexpr int kStages = minimum(minimum<int>(kIterations, kSmemBudgetBytes / sizeof(Stage)),
                                maximum(kMinStages, 1024 * kPipelineKib / sizeof(Stage)));

// Limit the registers to about the number required, so that dependent kernels can be resident at the same time.
constexpr int kEstimatedRegisters = kBlockRows / 2 * kChunksPerWarp + 4 * kGroupsPerStage * kAccumulatorTiles +
                                    (HAS_NORM || kIterations > 1 ? 48 + 4 * kGroupsPerStage : 24);
constexpr int kMinBlocksPerSm = maximum(1, 65536 / (maximum(64, kEstimatedRegisters) * round_up(kThreads, 128)));

extern "C" __device__ const LaunchConfig launch_config{
    .block_count = kRowBlocks * ceil_div(kTotalGroups, kGroupsPerBlock),
    .threads_per_block = kThreads,
    .smem_bytes = kStages * sizeof(Stage),
    .use_pdl = true,
    .prefer_max_smem = true};

inline int get_warp_id() { return threadIdx.x / 32; }

/// The K index at which this lane's vector starts in `chunk` of its warp.
inline int get_k_offset(int chunk) { return 32 * (get_warp_id() * kChunksPerWarp + chunk) + 8 * (get_lane_id() % 4); }
inline bool has_chunk(int chunk) { return kChunks % kChunksPerWarp == 0 || get_k_offset(chunk) < GEMM_K; }

/// The rows and columns of the output that this block computes.
struct BlockTile {
  int first_row = blockIdx.x % kRowBlocks * kBlockRows;
  int first_column = blockIdx.x / kRowBlocks * kGroupsPerBlock * 8;
  int end_column = minimum(first_column + kGroupsPerBlock * 8, GEMM_N);

  [[nodiscard]] int get_group_column(int iteration, int group) const {
    return first_column + 8 * (iteration * kGroupsPerStage + group);
  }

  /// for_each_output_pair() calls visitor(output_index, group, pair, row, column) for each of this thread's pairs of
  /// adjacent outputs in one iteration.
  static constexpr int kPairsPerThread = ceil_div(kGroupsPerStage * kValidRows * 4, kThreads);
  template <class Visitor>
  __forceinline__ void for_each_output_pair(int iteration, Visitor visitor) const {
#pragma unroll
    for (int output_index = 0; output_index < kPairsPerThread; ++output_index) {
      const int index = output_index * kThreads + threadIdx.x;
      const int group = index / (kValidRows * 4), pair = index % (kValidRows * 4);
      const int row = first_row + pair / 4, column = get_group_column(iteration, group) + pair % 4 * 2;
      if (group < kGroupsPerStage && row < GEMM_M && column < end_column)
        visitor(output_index, group, pair, row, column);
    }
  }
};

/// Issues cp.async for the weights of `iteration`. Each lane copies only what it reads later, so no barrier is needed.
inline void load_weights_async(Stage& stage, const DecodeLinearArgs& args, const BlockTile& block_tile, int iteration) {
#pragma unroll
  for (int group = 0; group < kGroupsPerStage; ++group) {
    const int column = block_tile.get_group_column(iteration, group) + get_lane_id() / 4;
    if (column >= block_tile.end_column) break;
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerWarp; ++chunk) {
      cp_async<sizeof(WeightVector)>(&stage[group][get_warp_id()].weights[chunk][get_lane_id()],
                                     get_weight_row(args, column) + get_k_offset(chunk), has_chunk(chunk));
    }
  }
  cp_async_commit();
}

/// This lane's vectors of x, in registers.
struct InputFragments {
  Bf16Vector vectors[kRowGroups][kChunksPerWarp] = {};

  __forceinline__ void load_rows(const DecodeLinearArgs& args, int first_row) {
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerWarp; ++chunk) {
#pragma unroll
      for (int row_group = 0; row_group < kRowGroups; ++row_group) {
        const int row = first_row + 8 * row_group + get_lane_id() / 4;
        if ((GEMM_M % kBlockRows == 0 || row < GEMM_M) && has_chunk(chunk))
          vectors[row_group][chunk] = *reinterpret_cast<const Bf16Vector*>(args.x + row * GEMM_K + get_k_offset(chunk));
      }
    }
  }

  __forceinline__ void normalize(const float* weight, const float* bias, float epsilon) {
    __shared__ FloatPair warp_moments[kBlockRows][kWarps];
#pragma unroll
    for (int row_group = 0; row_group < kRowGroups; ++row_group) {
      RowMoments lane_moments;
#pragma unroll
      for (int chunk = 0; chunk < kChunksPerWarp; ++chunk) {
#pragma unroll
        for (const float value : to_floats(vectors[row_group][chunk]).values) lane_moments.add(value);
      }
      lane_moments = lane_moments.reduce_over_lanes<4>();
      warp_moments[8 * row_group + get_lane_id() / 4][get_warp_id()] = {lane_moments.sum, lane_moments.square_sum};
    }
    __syncthreads();  // warp_moments, weight and bias are visible to the block
    RowNormalizer normalizers[kRowGroups];
#pragma unroll
    for (int row_group = 0; row_group < kRowGroups; ++row_group) {
      RowMoments row_moments;
#pragma unroll
      for (int first_warp = 0; first_warp < kWarps; first_warp += 4) {
        const int warp = first_warp + get_lane_id() % 4;
        const FloatPair partial = warp < kWarps ? warp_moments[8 * row_group + get_lane_id() / 4][warp] : FloatPair{};
        row_moments = {row_moments.sum + partial.elements[0], row_moments.square_sum + partial.elements[1]};
      }
      normalizers[row_group] = {row_moments.reduce_over_lanes<4>(), epsilon};
    }
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerWarp; ++chunk) {
      if (!has_chunk(chunk)) continue;
      const auto w = load_elements<8>(weight + get_k_offset(chunk)), b = load_elements<8>(bias + get_k_offset(chunk));
#pragma unroll
      for (int row_group = 0; row_group < kRowGroups; ++row_group) {
        Bf16Vector& vector = vectors[row_group][chunk];
        // Stops the compiler from keeping the floats of the moments loop live, which takes twice the registers.
        asm volatile(""
                     : "+r"(vector.elements[0]), "+r"(vector.elements[1]), "+r"(vector.elements[2]),
                       "+r"(vector.elements[3]));
        auto x = to_floats(vector);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = normalizers[row_group](x[i], w[i], b[i]);
        store_elements(reinterpret_cast<bf16*>(&vector), x);
      }
    }
  }

  /// Multiplies x by this warp's weights in `stage` and overwrites them with the partial sums.
  __forceinline__ void run_mma(Stage& stage) const {
    // The MMA has M = 16. With only 8 rows, the two halves of a vector use separate MMA rows and accumulators.
    float sums[kGroupsPerStage][kAccumulatorTiles][4] = {};
#pragma unroll
    for (int chunk = 0; chunk < kChunksPerWarp; ++chunk) {
#pragma unroll
      for (int group = 0; group < kGroupsPerStage; ++group) {
        const auto [w] = to_bf16_vector(stage[group][get_warp_id()].weights[chunk][get_lane_id()]);
#pragma unroll
        for (int tile = 0; tile < kAccumulatorTiles; ++tile) {
          const auto &top_rows = vectors[2 * tile % kRowGroups][chunk].elements,
                     &bottom_rows = vectors[(2 * tile + 1) % kRowGroups][chunk].elements;
          if constexpr (kRowGroups == 1) {
            mma_m16n8k16(sums[group][tile], {top_rows[0], top_rows[2], top_rows[1], top_rows[3]}, w[2 * tile],
                         w[2 * tile + 1]);
          } else {
            mma_m16n8k16(sums[group][tile], {top_rows[0], bottom_rows[0], top_rows[1], bottom_rows[1]}, w[0], w[1]);
            mma_m16n8k16(sums[group][tile], {top_rows[2], bottom_rows[2], top_rows[3], bottom_rows[3]}, w[2], w[3]);
          }
        }
      }
    }
    __syncwarp();  // all lanes have read the weights that the sums overwrite
#pragma unroll
    for (int group = 0; group < kGroupsPerStage; ++group) {
#pragma unroll
      for (int row_group = 0; row_group < kRowGroups; ++row_group) {
        const auto get_sum = [&](int i) {
          if constexpr (kRowGroups == 1) return sums[group][0][i] + sums[group][kAccumulatorTiles - 1][2 + i];
          return sums[group][row_group / 2][row_group % 2 * 2 + i];
        };
        stage[group][get_warp_id()].sums[32 * row_group + get_lane_id()] = {get_sum(0), get_sum(1)};
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, kMinBlocksPerSm) decode_linear_mma(const DecodeLinearArgs args) {
  extern __shared__ Stage stages[];
  __shared__ __align__(16) float norm_parameters[2][HAS_NORM ? GEMM_K : 4];
  launch_dependent_grids();  // before the wait, so that kernels after the next one can also load their weights
  const BlockTile block_tile;
#pragma unroll
  for (int iteration = 0; iteration < kStages; ++iteration)
    load_weights_async(stages[iteration], args, block_tile, iteration);
  if (kIterations > 1 && threadIdx.x == 0) {
    const int first_unloaded_column = block_tile.get_group_column(kStages, 0);
    prefetch_l2(
        get_weight_row(args, first_unloaded_column),
        minimum<int>((block_tile.end_column - first_unloaded_column) * GEMM_K, 1024 * kPrefetchKib / sizeof(Weight)));
    if constexpr (INT8_WEIGHTS)
      prefetch_l2(args.scales + block_tile.first_column, block_tile.end_column - block_tile.first_column);
    if constexpr (HAS_BIAS)
      prefetch_l2(args.bias + block_tile.first_column, block_tile.end_column - block_tile.first_column);
  }
  Epilogue<2> epilogues[BlockTile::kPairsPerThread];
  const auto load_parameters = [&](int output_index, int, int, int, int column) {
    epilogues[output_index].load_parameters(args, column);
  };
  const auto load_inputs = [&](int output_index, int, int, int row, int column) {
    epilogues[output_index].load_inputs(args, row, column);
  };
  block_tile.for_each_output_pair(0, load_parameters);
#pragma unroll
  for (int first_k = 0; HAS_NORM && first_k < GEMM_K; first_k += 4 * kThreads) {
    const int k = first_k + 4 * threadIdx.x;
    if (k >= GEMM_K) break;
    store_elements(&norm_parameters[0][k], load_elements<4>(args.norm_weight + k));
    store_elements(&norm_parameters[1][k], HAS_NORM_BIAS ? load_elements<4>(args.norm_bias + k) : FloatVector<4>{});
  }

  wait_on_dependent_grids();
  InputFragments x;
  x.load_rows(args, block_tile.first_row);
  block_tile.for_each_output_pair(0, load_inputs);
  if constexpr (HAS_NORM) x.normalize(norm_parameters[0], norm_parameters[1], args.epsilon);

  for (int iteration = 0;;) {
    Stage& stage = stages[iteration % kStages];
    cp_async_wait_group<kStages - 1>();
    x.run_mma(stage);
    __syncthreads();  // all warps have written their partial sums
    block_tile.for_each_output_pair(iteration, [&](int output_index, int group, int pair, int row, int column) {
      FloatVector<2> sums;
#pragma unroll
      for (const WarpBuffer& warp_buffer : stage[group]) sums += load_elements<2>(warp_buffer.sums[pair].elements);
      epilogues[output_index].store_output(args, row, column, sums);
    });
    if (++iteration == kIterations) return;
    __syncthreads();  // the partial sums have been read, so the stage can be reused
    load_weights_async(stage, args, block_tile, iteration + kStages - 1);
    block_tile.for_each_output_pair(iteration, load_parameters);
    block_tile.for_each_output_pair(iteration, load_inputs);
  }
}
