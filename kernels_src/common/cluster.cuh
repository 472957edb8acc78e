// Communication between the CLUSTER_SIZE blocks of a thread block cluster through distributed shared memory (DSMEM).
// Before sm_90, CLUSTER_SIZE is 1 and the same interface operates within a single block.
#pragma once

#include "common/vector_io.cuh"

#if CLUSTER_SIZE > 1
#include "common/sm90/pipeline.cuh"
#define KILN_CLUSTER_DIMS __cluster_dims__(CLUSTER_SIZE, 1, 1)
#else
#define KILN_CLUSTER_DIMS
#endif

namespace kiln {

inline int get_block_rank_in_cluster() { return blockIdx.x % CLUSTER_SIZE; }

/// An mbarrier that counts the bytes that `st.async` writes to this block's shared memory. A cluster-wide barrier would
/// also be correct, but it waits for all outstanding global stores and invalidates the L1 cache.
class DsmemBarrier {
 public:
  /// Initializes `barriers`. All threads of the cluster must call this before any other member function.
  template <int kCount>
  static void init_barriers(DsmemBarrier (&barriers)[kCount]) {
#if CLUSTER_SIZE > 1
    if (threadIdx.x < kCount) barriers[threadIdx.x].barrier_.init(1);
    fence_barrier_init();
    // Every block's barriers are initialized before any block issues a remote store.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  /// Stores `values` at the shared memory address `destination` in block `rank`, and signals that block's barrier.
  template <int N>
  void store_remote(int rank, float* destination, const FloatVector<N>& values) {
#if CLUSTER_SIZE > 1
    const auto get_remote_address = [rank](const void* smem_pointer) {
      u32 address = cast_smem_ptr_to_uint(smem_pointer);
      asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
      return address;
    };
#pragma unroll
    for (int i = 0; i < N; i += N % 4 == 0 ? 4 : 1) {
      if constexpr (N % 4 == 0) {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
                         get_remote_address(destination + i)),
                     "r"(get_remote_address(this)), "f"(values[i]), "f"(values[i + 1]), "f"(values[i + 2]),
                     "f"(values[i + 3])
                     : "memory");
      } else {
        asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %2, [%1];" ::"r"(
                         get_remote_address(destination + i)),
                     "r"(get_remote_address(this)), "f"(values[i])
                     : "memory");
      }
    }
#else
    store_elements(destination, values);
#endif
  }

  /// Waits until `phase` (counted from 0) has received `expected_bytes`. All threads of the block must call this.
  void wait_for_bytes(int expected_bytes, int phase) {
#if CLUSTER_SIZE > 1
    if (threadIdx.x == 0) barrier_.arrive_and_expect_tx(expected_bytes);
    barrier_.wait(phase);
#else
    __syncthreads();  // the stores of all threads are visible
#endif
  }

#if CLUSTER_SIZE > 1
 private:
  MBarrier barrier_;
#endif
};

}  // namespace kiln
