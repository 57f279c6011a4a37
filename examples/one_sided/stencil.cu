// Heat flows on a torus, in one kernel that runs for all steps and exchanges its halos itself.
//
//   nvcc -std=c++17 -arch=native -I dist/include stencil.cu -L dist/lib -lshmem -Xlinker -rpath=$PWD/dist/lib
//   dist/bin/oshrun -np 2 ./a.out
//
// For an AMD GPU: hipcc -std=c++17 -I dist/include stencil.cu -L dist/lib -lshmem -Wl,-rpath=$PWD/dist/lib
//
// Each block owns a band of rows, with a halo row above and below. It needs no barrier: a neighbour's signal
// says that a halo has arrived, and also that the neighbour has finished reading the other copy of its band.
#include "common.h"

constexpr int kWidth = 512, kRows = 16, kBandsPerPe = 4, kSteps = 200;
constexpr int kBandCells = (kRows + 2) * kWidth;

// Dividing by 4 is exact, so the host gets the same bits.
__host__ __device__ float relax(const float* above, const float* row, const float* below, int x) {
  return ((above[x] + below[x]) + (row[(x + 1) % kWidth] + row[(x + kWidth - 1) % kWidth])) / 4;
}

struct Band {
  int pe, block;
};

__device__ Band neighbour(int offset) {
  const int bands = nvshmem_n_pes() * kBandsPerPe;
  const int band = (nvshmem_my_pe() * kBandsPerPe + blockIdx.x + offset + bands) % bands;
  return {band / kBandsPerPe, band % kBandsPerPe};
}

// `cells` holds two copies of every band, which take turns. `arrived` counts each band's two kinds of halo.
__global__ void simulate(float* cells, uint64_t* arrived) {
  const Band up = neighbour(-1), down = neighbour(1);
  for (int step = 0; step < kSteps; step++) {
    float* bands = cells + step % 2 * kBandsPerPe * kBandCells;
    const float* now = bands + blockIdx.x * kBandCells;
    float* next = cells + ((step + 1) % 2 * kBandsPerPe + blockIdx.x) * kBandCells;

    nvshmemx_float_put_signal_nbi_block(bands + up.block * kBandCells + (kRows + 1) * kWidth, now + kWidth,
                                        kWidth, arrived + 2 * up.block + 1, 1, NVSHMEM_SIGNAL_ADD, up.pe);
    nvshmemx_float_put_signal_nbi_block(bands + down.block * kBandCells, now + kRows * kWidth, kWidth,
                                        arrived + 2 * down.block, 1, NVSHMEM_SIGNAL_ADD, down.pe);
    if (threadIdx.y == 0 && threadIdx.x < 2) {
      nvshmem_signal_wait_until(arrived + 2 * blockIdx.x + threadIdx.x, NVSHMEM_CMP_GT, step);
    }
    __syncthreads();

    for (int y = 1 + threadIdx.y; y <= kRows; y += blockDim.y) {
      const float* row = now + y * kWidth;
      for (int x = threadIdx.x; x < kWidth; x += blockDim.x)
        next[y * kWidth + x] = relax(row - kWidth, row, row + kWidth, x);
    }
    __syncthreads();
  }
}

std::vector<float> on_the_host(std::vector<float> now, int height) {
  std::vector<float> next(now.size());
  for (int step = 0; step < kSteps; step++) {
    for (int y = 0; y < height; y++) {
      const float *above = &now[(y + height - 1) % height * kWidth], *below = &now[(y + 1) % height * kWidth];
      for (int x = 0; x < kWidth; x++) next[y * kWidth + x] = relax(above, &now[y * kWidth], below, x);
    }
    now.swap(next);
  }
  return now;
}

int main() {
  start();
  const int height = nvshmem_n_pes() * kBandsPerPe * kRows;
  std::vector<float> initial(height * kWidth);
  for (size_t cell = 0; cell < initial.size(); cell++) initial[cell] = cell * 2654435761u % 1000;
  const auto first_cell = [](int block) { return (nvshmem_my_pe() * kBandsPerPe + block) * kRows * kWidth; };

  float* cells = symmetric_zeros<float>(2 * kBandsPerPe * kBandCells);
  uint64_t* arrived = symmetric_zeros<uint64_t>(2 * kBandsPerPe);
  for (int block = 0; block < kBandsPerPe; block++) {
    const auto band = initial.begin() + first_cell(block);
    upload(cells + block * kBandCells + kWidth, std::vector<float>(band, band + kRows * kWidth));
  }
  void* arguments[] = {&cells, &arrived};
  check(cudaError_t(
      nvshmemx_collective_launch((const void*)simulate, kBandsPerPe, dim3(64, 4), arguments, 0, nullptr)));
  check(cudaDeviceSynchronize());

  const std::vector<float> expected = on_the_host(initial, height);
  size_t wrong = 0;
  for (int block = 0; block < kBandsPerPe; block++) {
    const auto band =
        download(cells + (kSteps % 2 * kBandsPerPe + block) * kBandCells + kWidth, kRows * kWidth);
    for (size_t cell = 0; cell < band.size(); cell++)
      wrong += band[cell] != expected[first_cell(block) + cell];
  }
  return finish("stencil", wrong, kBandsPerPe * kRows * kWidth);
}
