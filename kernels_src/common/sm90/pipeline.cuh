// mbarrier wrappers, a multistage producer-consumer pipeline for TMA loads, and warp specialization (sm_90).
#pragma once

#include "common/mma.cuh"

namespace kiln {

/// Broadcasts lane 0's `value`, so that the compiler treats it, and branches that depend on it, as warp-uniform.
inline int make_warp_uniform(int value) { return __shfl_sync(0xffffffffU, value, 0); }

/// Returns true in exactly one lane, always the same one. All 32 lanes must call it.
inline bool elect_one_sync() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected != 0;
}

/// An mbarrier in shared memory. Phases are numbered 0, 1, 2, ...; a phase completes when all arrivals and all expected
/// transaction bytes have been counted.
struct MBarrier {
  u64 state;

  void init(int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(cast_smem_ptr_to_uint(this)), "r"(arrival_count));
  }

  void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(cast_smem_ptr_to_uint(this)) : "memory");
  }

  /// Arrives at the barrier with the same shared memory address in block `rank` of the cluster.
  void arrive_remote(int rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; "
        "}" ::"r"(cast_smem_ptr_to_uint(this)),
        "r"(rank)
        : "memory");
  }

  void arrive_and_expect_tx(u32 transaction_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(cast_smem_ptr_to_uint(this)),
                 "r"(transaction_bytes)
                 : "memory");
  }

  /// Waits until `phase` has completed. Only its parity is tested, so the caller must never be two phases ahead of or
  /// behind the barrier. On a newly initialized barrier, waiting for phase -1 returns immediately.
  void wait(u32 phase) {
    u32 is_complete = 0;
    for (int attempt = 0; is_complete == 0; ++attempt) {  // NOLINT(bugprone-infinite-loop): the asm writes it
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(is_complete)
                   : "r"(cast_smem_ptr_to_uint(this)), "r"(phase % 2)
                   : "memory");
      if (kMaxWaitAttempts > 0 && attempt == kMaxWaitAttempts) asm volatile("trap;");
    }
  }

  /// Debugging aid: a limit such as 1 << 20 turns a pipeline deadlock into a trap. 0 means no limit.
  static constexpr int kMaxWaitAttempts = 0;
};

/// Makes this thread's mbarrier initializations visible to TMA and, after the next block or cluster barrier, to other
/// threads.
inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Named barrier for the 128 threads of `warpgroup`. Barrier 0 is reserved for __syncthreads().
inline void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory"); }

/// Full and empty barriers of a circular buffer of kStages stages, like cutlass::PipelineTmaAsync. `load_index` counts
/// loads from the start of the kernel and selects stage load_index % kStages.
template <int kStages>
struct TmaPipeline {
  MBarrier full_barriers[kStages], empty_barriers[kStages];

  void init(int consumer_count) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_barriers[stage].init(1);
      empty_barriers[stage].init(consumer_count);
    }
  }

  /// Waits until every consumer has released the previous contents of the stage.
  void producer_acquire(u32 load_index) { empty_barriers[load_index % kStages].wait(load_index / kStages - 1); }

  /// Sets the expected `transaction_bytes` and returns the full barrier that the stage's TMA loads must signal.
  MBarrier& producer_expect_tx(u32 load_index, u32 transaction_bytes) {
    full_barriers[load_index % kStages].arrive_and_expect_tx(transaction_bytes);
    return full_barriers[load_index % kStages];
  }

  /// Waits until the stage's TMA loads have completed.
  void consumer_wait(u32 load_index) { full_barriers[load_index % kStages].wait(load_index / kStages); }

  /// Releases the stage with one arrival per thread, for a pipeline whose `consumer_count` counts threads.
  void consumer_release_per_thread(u32 load_index) { empty_barriers[load_index % kStages].arrive(); }

  /// Releases the stage with one arrival per warp. In a cluster the warp arrives in every block, because each block
  /// multicasts into this stage.
  template <int kClusterSize = 1>
  void consumer_release(u32 load_index) {
    if constexpr (kClusterSize == 1) {
      if (get_lane_id() == 0) empty_barriers[load_index % kStages].arrive();
    } else {
      if (get_lane_id() < kClusterSize) empty_barriers[load_index % kStages].arrive_remote(get_lane_id());
    }
  }
};

/// Splits the block into kConsumerWarpgroups consumer warpgroups, which call run_consumer(warpgroup, warp), and one
/// producer warpgroup, in which a single thread calls run_producer(). setmaxnreg reallocates most of the producer
/// warpgroup's registers to the consumers.
template <int kConsumerWarpgroups, class Producer, class Consumer>
__forceinline__ void run_warp_specialized(Producer run_producer, Consumer run_consumer) {
  constexpr int kProducerRegisters = kConsumerWarpgroups == 3 ? 32 : 24;
  constexpr int kInitialRegisters = 512 / (kConsumerWarpgroups + 1) / 8 * 8;
  constexpr int kConsumerRegisters =
      ((kConsumerWarpgroups + 1) * kInitialRegisters - kProducerRegisters) / kConsumerWarpgroups / 8 * 8;
  const int warp = make_warp_uniform(threadIdx.x / 32);
  if (warp >= 4 * kConsumerWarpgroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == 4 * kConsumerWarpgroups && elect_one_sync()) run_producer();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    run_consumer(warp / 4, warp % 4);
  }
}

}  // namespace kiln
