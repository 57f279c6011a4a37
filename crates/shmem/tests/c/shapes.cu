// The vendors' calls from nvcc's kernels, in launches of one to three dimensions. It needs a GPU.
#include <cuda_runtime.h>

#include "expect.h"
#include "vendor_kernels.h"

__global__ void use_both(Arrays arrays, rocshmem::rocshmem_team_t reversed) {
  use_nvshmem(arrays);
  use_rocshmem(arrays, reversed);
}

// Without launch bounds, it must still fit 1,024 threads in a block.
__global__ void largest_block(char* to, const char* from, size_t bytes, uint64_t* flag, int pe) {
  nvshmemx_putmem_signal_block(to, from, bytes, flag, 1, NVSHMEM_SIGNAL_ADD, pe);
  nvshmemx_barrier_all_block();
  nvshmemx_getmem_block(to, from, bytes, pe);
}

__global__ void count(int* marks) {
  marks[flat::thread_in_grid()] += flat::grid_threads();
  if (flat::thread_in_grid() == 0)
    flat::Context(unisono_shmem_pe).print("PE ", nvshmem_my_pe(), " counts ", flat::grid_threads());
}

int main() {
  using namespace rocshmem;
  nvshmem_init();
  int gpus, errors;
  EXPECT(!cudaGetDeviceCount(&gpus) && !cudaSetDevice(nvshmem_my_pe() % gpus));
  const int pes = nvshmem_n_pes();
  rocshmem_team_t reversed;
  EXPECT(!rocshmem_team_split_strided(ROCSHMEM_TEAM_WORLD, pes - 1, -1, pes, nullptr, 0, &reversed));
  for (dim3 shape : {dim3(3), dim3(100), dim3(9, 7), dim3(5, 3, 7)}) {
    int* ints = (int*)nvshmem_calloc(512, 4);
    use_both<<<1, shape>>>({ints, ints + 128, ints + 511, (uint64_t*)nvshmem_calloc(2, 8)}, reversed);
    EXPECT(!cudaGetLastError() && !cudaDeviceSynchronize());
    EXPECT(!cudaMemcpy(&errors, ints + 511, 4, cudaMemcpyDeviceToHost) && errors == 0);
    EXPECT(nvshmem_int_g(ints + 256, nvshmem_my_pe()) == 1000 * nvshmem_my_pe());
  }
  constexpr int kThreads = 2 * 3 * 4 * 5 * 3 * 7;
  static int found[kThreads];
  int* marks = (int*)nvshmem_calloc(2 * kThreads + 2, 4);
  count<<<dim3(2, 3, 4), dim3(5, 3, 7)>>>(marks);
  EXPECT(!cudaDeviceSynchronize());
  nvshmem_barrier_all();
  largest_block<<<1, 1024>>>((char*)(marks + kThreads), (char*)marks, sizeof found,
                             (uint64_t*)(marks + 2 * kThreads), pes - 1 - nvshmem_my_pe());
  EXPECT(!cudaGetLastError() && !cudaDeviceSynchronize());
  EXPECT(!cudaMemcpy(found, marks + kThreads, sizeof found, cudaMemcpyDeviceToHost));
  for (int mark : found) EXPECT(mark == kThreads);
  printf("PE %d passed\n", nvshmem_my_pe());
  nvshmem_finalize();
}
