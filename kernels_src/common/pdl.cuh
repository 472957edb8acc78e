// Programmatic dependent launch (PDL). On sm_90 and later, a kernel with LaunchConfig::use_pdl may start while earlier
// kernels of its stream are still running, which hides launch latency. Before sm_90 these functions are no-ops.
//
// Such a kernel must call wait_on_dependent_grids(). Before that call it may:
//   - use registers and shared memory, for example to initialize mbarriers;
//   - read or prefetch global memory that no kernel that may still be running writes.
// It must not write global memory, or read the output of such a kernel, until the call returns.
//
// "May still be running" covers more than the preceding kernel. A kernel that calls launch_dependent_grids() before its
// own wait lets its successor overlap its predecessors too. The overlap extends back to, and includes, the most recent
// kernel that waits before it launches dependents, or that does not use PDL.
//
// Most kernels begin with pdl_wait_and_launch_dependents(). These decode kernels instead launch dependents first, and
// load data before they wait:
//   - decode_linear_gemv.cu and decode_linear_mma.cu load weights, quantization scales, biases and norm parameters,
//     which are constant during decoding. They read activations and residuals after the wait.
//   - decode_attention_split_kv.cu loads positions and KV cache entries of earlier decode steps. Those are complete,
//     because the first kernel of a step waits before it launches dependents. It reads the current step's QKV and
//     attention bounds, and appends to the KV cache, after the wait.
#pragma once

namespace kiln {

/// Blocks until all earlier kernels of the stream have completed and their writes are visible. Call it before reading
/// memory that they write, and before writing memory that they access.
inline void wait_on_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Allows the next kernel to start once every block of this kernel has called this function or exited. It does not
/// order memory accesses.
inline void launch_dependent_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Default prologue of a PDL kernel. Call it before the first global memory access.
inline void pdl_wait_and_launch_dependents() {
  wait_on_dependent_grids();
  launch_dependent_grids();
}

}  // namespace kiln
