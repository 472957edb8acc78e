// Samples the next token of each of ROW_COUNT slots from softmax(inverse_temperature * logits) with top-k and top-p
// filtering, matching host/ops/inference/sampling.cpp. logits is [ROW_COUNT, COLUMN_COUNT], of which the first
// VOCAB_SIZE columns are sampled, and sequences is [ROW_COUNT, MAX_SEQ_LEN + 1].
//
// There is no sort: top-k finds its threshold by bisection, and top-p uses rejection sampling, which resamples among
// the more probable tokens whenever a sample is outside the top-p set.
// Each slot uses 32 warps in CLUSTER_SIZE blocks, and each warp processes a contiguous range of the logits.
#include "abi/sampling.h"
#include "common/cluster.cuh"
#include "common/pdl.cuh"
#include "common/reduce.cuh"
#include "math/sampling.h"

using namespace kiln;

constexpr int kThreads = 1024 / CLUSTER_SIZE;
constexpr int kVectorsPerLane = ceil_div(VOCAB_SIZE, 32 * 32 * 4);  // 4 logits per vector
constexpr int kUnrollFactor = CLUSTER_SIZE > 1 ? 16 : 4;
constexpr u32 kFullMask = 0xffffffffU;

extern "C" __device__ const LaunchConfig launch_config{.block_count = static_cast<i64>(ROW_COUNT) * CLUSTER_SIZE,
                                                       .threads_per_block = kThreads,
                                                       .use_pdl = true,
                                                       .prefer_max_smem = true};

inline float warp_reduce_min(float value) { return -warp_reduce<32>(-value, MaxOp{}); }

/// Returns the sum of `value` over the lanes with a lower index.
inline float warp_exclusive_scan(float value) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_up_sync(kFullMask, value, distance);
    if (lane >= distance) value += other;
  }
  const float exclusive_sum = __shfl_up_sync(kFullMask, value, 1);
  return lane > 0 ? exclusive_sum : 0;
}

// Double-buffered, so that a warp can send without waiting for the other warps to read the previous values.
__shared__ DsmemBarrier dsmem_barriers[2];

/// Samples one row of logits. All 32 warps must call each method together. Token ids are exchanged as floats, which
/// represent them exactly.
class Sampler {
 public:
  Sampler(const float* logits, float inverse_temperature) : logits_(logits), inverse_temperature_(inverse_temperature) {
    DsmemBarrier::init_barriers(dsmem_barriers);
  }

  /// Returns the first token with the maximum logit, or kNoToken if a logit is not finite. Must be called first: it
  /// initializes max_logit_ and logit_threshold_.
  __forceinline__ int find_argmax() {
    float max_logit = -kInfinity, min_logit = kInfinity, nan_accumulator = 0;
    int argmax = 0;
    for_each_logit_coalesced([&](float logit, int token) {
      argmax = logit > max_logit ? token : argmax;
      max_logit = fmaxf(max_logit, logit);
      const float valid_logit = token < VOCAB_SIZE ? logit : 0;
      min_logit = fminf(min_logit, valid_logit);
      nan_accumulator += 0 * valid_logit;
    });
    const auto reduce_stats = [](const FloatVector<4>& lane_stats) {
      const float warp_max = warp_reduce<32>(lane_stats[0], MaxOp{});
      return FloatVector<4>{warp_max, warp_reduce_min(lane_stats[0] == warp_max ? lane_stats[1] : kInfinity),
                            warp_reduce_min(lane_stats[2]), warp_reduce<32>(lane_stats[3])};
    };
    const FloatVector<4> row_stats =
        reduce_stats(all_gather(reduce_stats({max_logit, static_cast<float>(argmax), min_logit, nan_accumulator})));
    max_logit_ = row_stats[0];
    logit_threshold_ = row_stats[2];
    return row_stats[3] == 0 ? static_cast<int>(row_stats[1]) : kNoToken;
  }

  /// Raises logit_threshold_ by bisection until it keeps only the k largest logits and their ties.
  __forceinline__ void apply_top_k(int k) {
    for (float upper_bound = nextafterf(max_logit_, kInfinity);;) {
      const float midpoint = 0.5F * logit_threshold_ + 0.5F * upper_bound;
      if (midpoint <= logit_threshold_ || midpoint >= upper_bound) return;
      const float count =
          warp_reduce<32>(compute_warp_sums([=](float logit) { return logit >= midpoint ? 1.0F : 0.0F; }));
      if (count < static_cast<float>(k)) {
        upper_bound = midpoint;
      } else {
        logit_threshold_ = midpoint;
        if (count == static_cast<float>(k)) return;
      }
    }
  }

  __forceinline__ int sample_top_p(float top_p, u64 rng_key, int position) {
    float top_p_mass = 0;
    for (int attempt = 0, token = 0;; ++attempt) {
      const float warp_mass = compute_warp_sums([&](float logit) { return compute_weight(logit); });
      const float mass = warp_reduce<32>(warp_mass);
      if (attempt == 0) top_p_mass = top_p * mass;
      if (attempt > 0 && (mass < top_p_mass || mass == 0)) return token;
      token = search_cdf(warp_mass, random_uniform(rng_key, position, attempt) * mass);
      if (top_p >= 1) return token;
      logit_threshold_ = nextafterf(logits_[token], kInfinity);
    }
  }

 private:
  [[nodiscard]] float compute_weight(float logit) const {
    return fast_exp2(logit >= logit_threshold_ ? (logit - max_logit_) * inverse_temperature_ * kLog2E : -kInfinity);
  }

  /// Calls visitor(logit, token) for this lane's vectors, which start at `first_vector` within the warp's range and are
  /// `stride` vectors apart. Tokens >= VOCAB_SIZE have a logit of -infinity.
  template <class Visitor>
  __forceinline__ void for_each_logit(int first_vector, int stride, Visitor visitor) const {
    int first_token = 4 * (warp_ * 32 * kVectorsPerLane + first_vector);
    asm volatile("" : "+r"(first_token));  // stops the compiler from keeping all indices live across scans and spilling
#pragma unroll kUnrollFactor
    for (int vector_index = 0; vector_index < kVectorsPerLane; ++vector_index) {
      const int token = first_token + 4 * vector_index * stride;
      const auto values = load_elements<4>(logits_ + minimum(token, COLUMN_COUNT - 4));
#pragma unroll
      for (int i = 0; i < 4; ++i) visitor(token + i < VOCAB_SIZE ? values[i] : -kInfinity, token + i);
    }
  }

  template <class Visitor>
  __forceinline__ void for_each_logit_coalesced(Visitor visitor) const {
    for_each_logit(lane_, 32, visitor);
  }

  /// Returns to lane i the `warp_values` of warp i.
  template <int N>
  __forceinline__ FloatVector<N> all_gather(const FloatVector<N>& warp_values) {
    __shared__ AlignedArray<float, N> gather_buffer[2][32];
    const int buffer_index = gather_count_ % 2;
    if (lane_ < CLUSTER_SIZE)
      dsmem_barriers[buffer_index].store_remote(lane_, gather_buffer[buffer_index][warp_].elements, warp_values);
    dsmem_barriers[buffer_index].wait_for_bytes(sizeof gather_buffer[0], gather_count_++ / 2);
    return load_elements<N>(gather_buffer[buffer_index][lane_].elements);
  }

  /// Returns to lane i the sum of compute_term(logit) over the logits of warp i.
  template <class TermFunction>
  __forceinline__ float compute_warp_sums(TermFunction compute_term) {
    float sum = 0;
    for_each_logit_coalesced([&](float logit, int) { sum += compute_term(logit); });
    return all_gather(FloatVector<1>{warp_reduce<32>(sum)})[0];
  }

  /// Inverse CDF search: returns the last token with nonzero weight whose exclusive prefix sum is at most
  /// `target_mass`. Such a token exists regardless of rounding.
  __forceinline__ int search_cdf(float warp_mass, float target_mass) {
    const float exclusive_sum = warp_exclusive_scan(warp_mass);
    const int owner_warp = 31 - __clz(__ballot_sync(kFullMask, warp_mass > 0 && exclusive_sum <= target_mass));
    int selected_token = 0;
    if (warp_ == owner_warp) {
      target_mass -= __shfl_sync(kFullMask, exclusive_sum, owner_warp);
      float cumulative_mass = 0;
      for_each_logit(lane_ * kVectorsPerLane, 1, [&](float logit, int) { cumulative_mass += compute_weight(logit); });
      cumulative_mass = warp_exclusive_scan(cumulative_mass);
      for_each_logit(lane_ * kVectorsPerLane, 1, [&](float logit, int token) {
        const float token_weight = compute_weight(logit);
        selected_token = token_weight > 0 && cumulative_mass <= target_mass ? token : selected_token;
        cumulative_mass += token_weight;
      });
    }
    const FloatVector<1> warp_tokens =
        all_gather(FloatVector<1>{warp_reduce<32>(static_cast<float>(selected_token), MaxOp{})});
    return static_cast<int>(__shfl_sync(kFullMask, warp_tokens[0], owner_warp));
  }

  const float* logits_;
  float inverse_temperature_;
  float max_logit_ = 0;
  float logit_threshold_ = 0;  // tokens with a lower logit are filtered out
  int lane_ = threadIdx.x % 32;
  int warp_ = (get_block_rank_in_cluster() * kThreads + threadIdx.x) / 32;
  int gather_count_ = 0;
};

extern "C" __global__ void KILN_CLUSTER_DIMS __launch_bounds__(kThreads, CLUSTER_SIZE > 1 ? 4 : 1)
    sample(const SampleTokenArgs args) {
  const i64 slot = blockIdx.x / CLUSTER_SIZE;
  Sampler sampler(args.logits + slot * COLUMN_COUNT, args.inverse_temperature);
  wait_on_dependent_grids();
  const int position = args.positions[slot], max_position = args.max_positions[slot];
  const u64 rng_key = args.rng_keys[slot];
  int token = sampler.find_argmax();
  if (token != kNoToken && args.inverse_temperature != 0) {
    if (args.top_k > 0) sampler.apply_top_k(args.top_k);
    token = sampler.sample_top_p(args.top_p, rng_key, position);
  }
  if (get_block_rank_in_cluster() != 0 || threadIdx.x != 0) return;
  args.sequences[slot * (MAX_SEQ_LEN + 1) + position + 1] = token;
  if (token == kNoToken || position >= max_position) return;
  args.tokens[slot] = token;
  args.positions[slot] = position + 1;
}
