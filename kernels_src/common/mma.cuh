// Warp-level tensor core GEMM for sm_80 and later: bf16 mma.sync, with operands loaded by cp.async and ldmatrix.
#pragma once

#include "common/vector_io.cuh"

namespace kiln {

inline int get_lane_id() { return threadIdx.x % 32; }

inline u32 cast_smem_ptr_to_uint(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

extern __shared__ __align__(1024) char dynamic_smem[];

/// The block's dynamic shared memory, viewed as a `Storage`.
template <class Storage>
inline Storage& get_dynamic_smem() {
  return *reinterpret_cast<Storage*>(dynamic_smem);
}

/// Asynchronously copies kBytes from global to shared memory. If `predicate` is false, zero-fills without reading.
template <int kBytes>
inline void cp_async(void* destination, const void* source, bool predicate) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(cast_smem_ptr_to_uint(destination)), "l"(source),
                 "r"(predicate ? 16 : 0));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(cast_smem_ptr_to_uint(destination)), "l"(source),
                 "n"(kBytes), "r"(predicate ? kBytes : 0));
  }
}

/// Waits for all of this thread's cp.async operations. Other threads need a barrier before they read the data.
inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most kMaxPending of this thread's committed cp.async groups are pending.
template <int kMaxPending>
inline void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kMaxPending) : "memory");
}

/// Loads four 8x8 matrices from shared memory. Lanes 8i to 8i + 7 supply the row addresses of matrix i.
template <bool kTranspose>
inline void ldmatrix_x4(u32 (&fragment)[4], const bf16* row_address) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(cast_smem_ptr_to_uint(row_address)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(cast_smem_ptr_to_uint(row_address)));
  }
}

/// accum [16, 8] += A [16, 16] * B [16, 8], with bf16 operands and fp32 accumulation.
inline void mma_m16n8k16(float (&accum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(accum[0]), "+f"(accum[1]), "+f"(accum[2]), "+f"(accum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// One row of a shared memory tile. 16 bytes of padding avoid bank conflicts between the 8 rows of an ldmatrix.
template <int kColumns, class T = bf16>
struct alignas(16) SmemRow {
  T values[kColumns + 16 / sizeof(T)];
};

/// Operand A, [M, K] in bf16, distributed over a warp's registers with two values per register.
template <int M, int K>
struct FragmentA {
  u32 registers[M / 16][K / 16][4];

  __forceinline__ void load_from_smem(const SmemRow<K>* rows) {
#pragma unroll
    for (int m = 0; m < M / 16; ++m) {
#pragma unroll
      for (int k = 0; k < K / 16; ++k) {
        ldmatrix_x4<false>(registers[m][k], &rows[16 * m + get_lane_id() % 16].values[16 * k + get_lane_id() / 16 * 8]);
      }
    }
  }
};

/// An [M, N] fp32 accumulator distributed over a warp's registers. Each thread holds M / 8 rows and N / 4 columns,
/// addressed by thread-local indices r and c. The 4 lanes of a quad hold the same rows.
template <int M, int N>
struct Accumulator {
  static constexpr int kRowsPerThread = M / 8;
  static constexpr int kColumnsPerThread = N / 4;

  float values[M / 16][N / 8][4] = {};

  // Convert thread-local indices to the row and column within the [M, N] tile.
  static int get_row(int r) { return 8 * r + get_lane_id() / 4; }
  static int get_column(int c) { return c / 2 * 8 + get_lane_id() % 4 * 2 + c % 2; }

  float& operator()(int r, int c) { return values[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  /// Calls visitor(value, r, c) for each of this thread's values.
  template <class Visitor>
  __forceinline__ void for_each(Visitor visitor) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
#pragma unroll
      for (int c = 0; c < kColumnsPerThread; ++c) visitor((*this)(r, c), r, c);
    }
  }

  /// *this += A * B^T, for B [N, K] in shared memory.
  template <int K>
  __forceinline__ void accumulate_mma_transposed(const FragmentA<M, K>& a, const SmemRow<K>* b) {
    const bf16* const b_lane_base = &b[get_lane_id() / 16 * 8 + get_lane_id() % 8].values[get_lane_id() / 8 % 2 * 8];
    accumulate_tiles<false>(a, [&](int k, int n) { return b_lane_base + n * (K + 8) + k; });
  }

  /// *this += A * B, for B [K, N] in shared memory.
  template <int K>
  __forceinline__ void accumulate_mma(const FragmentA<M, K>& a, const SmemRow<N>* b) {
    const bf16* const b_lane_base = &b[get_lane_id() % 16].values[get_lane_id() / 16 * 8];
    accumulate_tiles<true>(a, [&](int k, int n) { return b_lane_base + k * (N + 8) + n; });
  }

  /// Converts to bf16, as operand A of a subsequent GEMM. Two adjacent 16x8 accumulator tiles have the register layout
  /// of one 16x16 A fragment, so no shuffle is needed.
  __forceinline__ FragmentA<M, N> to_fragment_a() {
    FragmentA<M, N> fragment;
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
#pragma unroll
      for (int n = 0; n < N / 8; ++n) {
        fragment.registers[r / 2][n / 2][n % 2 * 2 + r % 2] = pack_bf16x2((*this)(r, 2 * n), (*this)(r, 2 * n + 1));
      }
    }
    return fragment;
  }

  template <class T>
  __forceinline__ void store_to_smem(SmemRow<N, T>* rows) {
#pragma unroll
    for (int r = 0; r < kRowsPerThread; ++r) {
#pragma unroll
      for (int c = 0; c < kColumnsPerThread; c += 2) {
        store_elements(&rows[get_row(r)].values[get_column(c)], FloatVector<2>{(*this)(r, c), (*this)(r, c + 1)});
      }
    }
  }

 private:
  /// `get_b_address(k, n)` returns this lane's ldmatrix row address for the 16x16 tile of B at (k, n).
  template <bool kTranspose, int K, class AddressFunction>
  __forceinline__ void accumulate_tiles(const FragmentA<M, K>& a, AddressFunction get_b_address) {
#pragma unroll
    for (int k = 0; k < K / 16; ++k) {
#pragma unroll
      for (int n = 0; n < N / 16; ++n) {
        u32 b[4];
        ldmatrix_x4<kTranspose>(b, get_b_address(16 * k, 16 * n));
#pragma unroll
        for (int m = 0; m < M / 16; ++m) {
          mma_m16n8k16(values[m][2 * n], a.registers[m][k], b[0], b[1]);
          mma_m16n8k16(values[m][2 * n + 1], a.registers[m][k], b[2], b[3]);
        }
      }
    }
  }
};

}  // namespace kiln
