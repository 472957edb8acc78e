// Lets clang-tidy read the kernels as plain C++: what NVRTC builds in, and the two constants that every kernel has.
// tools/lint defines the other constants, with the sample values in kernels_src/abi/.
#pragma once
#pragma clang system_header

#define __CUDACC_RTC__
#define __global__
#define __device__
#define __grid_constant__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes)
#define __cluster_dims__(...)
#define __CUDA_ARCH__ 900

#define ELEMENT bf16
#define SM_COUNT 132

struct uint2 {
  unsigned x, y;
};
struct uint4 {
  unsigned x, y, z, w;
};
extern const uint4 threadIdx, blockIdx, blockDim;
int printf(const char*, ...);
float fminf(float, float), nextafterf(float, float), __shfl_up_sync(unsigned, float, int);
long lrintf(float);
int __clz(unsigned);

void __syncthreads();
void __syncwarp();
template <class T>
T __shfl_xor_sync(unsigned, T, int);
unsigned __ballot_sync(unsigned, bool);
int __popc(unsigned);
template <class T>
T __shfl_sync(unsigned, T, int);
bool __any_sync(unsigned, bool);
float __uint_as_float(unsigned);
unsigned __float_as_uint(float), __byte_perm(unsigned, unsigned, unsigned);
unsigned atomicInc(unsigned*, unsigned), atomicMax(unsigned*, unsigned);
float fabsf(float), __sinf(float), __cosf(float);
int __ffs(unsigned);
unsigned long __cvta_generic_to_shared(const void*);
unsigned long long atomicAdd(unsigned long long*, unsigned long long);
float __expf(float), __logf(float), logf(float), log1pf(float), sqrtf(float), rsqrtf(float), erff(float), cosf(float);
float __fdividef(float, float), fmaxf(float, float), fmaf(float, float, float);
