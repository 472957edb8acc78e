// The interface between host and kernels. abi/ holds every struct, enum and layout constant that they exchange, and
// both the host compiler and NVRTC compile it.
//
// Each kernel takes one argument struct. Its matrices are dense and row-major, and an absent optional pointer is null.
// The struct declares two lists, which are hidden from NVRTC because it would emit them as device variables:
//   kKernelPaths   the kernels that take it
//   kConstants     the macros that the host defines for these kernels, besides ELEMENT and SM_COUNT; omitted if none
// The host checks both whenever it lowers an op. The comment of each constant ends with a sample value, with which
// tools/lint parses the kernels.
#pragma once

namespace kiln {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long;
using u64 = unsigned long;

constexpr i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
constexpr i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }

/// Storage type of a bfloat16: the upper 16 bits of an fp32 value.
struct bf16 {
  u16 bits;
};

/// Element type of activations. Kernels are compiled with ELEMENT = float or bf16; the host only passes pointers.
#ifdef __CUDACC_RTC__
using Element = ELEMENT;
#else
struct Element;
#endif

/// Launch configuration. Every kernel source exports one as `launch_config`, which the host reads from the cubin.
struct LaunchConfig {
  i64 block_count;
  i64 threads_per_block;
  i64 smem_bytes = 0;            // dynamic shared memory per block
  bool use_pdl = false;          // programmatic dependent launch; see common/pdl.cuh
  bool prefer_max_smem = false;  // maximum shared memory carve-out, so that overlapping kernels can be co-resident
};

/// Values that change between launches of one CUDA graph, and are therefore read from device memory.
struct StepState {
  u64 seed;
  u64 step;
  /// Index of the micro-batch's first sequence in the global batch. Makes dropout independent of the batch partition.
  i64 first_sequence_index;
  float inv_target_count;  // 1 / (number of tokens of the global batch that are included in the loss)
  float learning_rate, beta1, beta2, epsilon, weight_decay;
  float bias_correction1, bias_correction2;  // 1 - beta^step
  float max_grad_norm;                       // 0 disables gradient clipping
  float muon_learning_rate, muon_momentum;
};

/// Independent streams derived from a run's seed, so that consuming one does not change the values of another.
enum class RandomStream { weights, dropout, data, sampling };

/// One dropout layer of the model. `id` selects its random number stream.
struct DropoutParams {
  const StepState* state;
  u32 id;
  float dropout_p;
};

}  // namespace kiln
