// The activation functions, and the arguments of the kernels in activation/.
#pragma once

#include "abi/common.h"

namespace kiln {

enum class Activation {
  gelu_tanh,
  gelu_erf,
  gelu_clipped,
  quick_gelu,
  silu,
  mish,
  hardswish,
  relu,
  relu2,
  relu6,
  leaky_relu,
  sigmoid,
  tanh,
  laplace,
  sqrt_softplus,
  linear,
  count
};

struct ActivationArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"activation/activation_forward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of x (e.g. 4000)
      "COLUMN_COUNT",  // columns of x (e.g. 768)
      "ACTIVATION",    // a value of Activation (e.g. 0)
  };
#endif
  Element* x;
  Element* derivative;  // optional
};

struct ActivationBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"activation/activation_backward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",      // rows of gradient (e.g. 4000)
      "COLUMN_COUNT",   // columns of gradient (e.g. 768)
      "PARTIAL_COUNT",  // partial sums per column (e.g. 100)
  };
#endif
  const Element* derivative;
  Element* gradient;
  float* partials;  // [PARTIAL_COUNT, COLUMN_COUNT]
};

struct GatedActivationArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"activation/gated_activation_forward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of out (e.g. 4000)
      "COLUMN_COUNT",  // columns of out (e.g. 768)
      "ACTIVATION",    // a value of Activation (e.g. 0)
  };
#endif
  const Element* x;
  Element* out;
};

struct GatedActivationBackwardArgs {
#ifndef __CUDACC_RTC__
  static constexpr const char* kKernelPaths[] = {"activation/gated_activation_backward.cu"};
  static constexpr const char* kConstants[] = {
      "ROW_COUNT",     // rows of d_out (e.g. 4000)
      "COLUMN_COUNT",  // columns of d_out (e.g. 768)
      "ACTIVATION",    // a value of Activation (e.g. 0)
  };
#endif
  const Element* x;
  const Element* d_out;
  Element* d_x;
};

}  // namespace kiln
