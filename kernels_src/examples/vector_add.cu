// kiln kernels run vector_add.cu --grid 4 --block 256 'f32[1000]=iota' 'f32[1000]=0.5' 'f32[1000]' u32=1000
extern "C" __global__ void vector_add(const float* a, const float* b, float* sum, unsigned count) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) sum[i] = a[i] + b[i];
}
