// kiln kernels run hello.cu --grid 2 --block 3
extern "C" __global__ void hello() { printf("Hello from thread %u of block %u\n", threadIdx.x, blockIdx.x); }
