// An all-reduce in the program's own kernel, with NCCL's device interface. It is built against NVIDIA's
// headers:
//   nvcc -std=c++17 -arch=native -I$NCCL/include nccl_device.cu -Ldist/lib -lnccl -cudart shared
//   unisono preload --gpus 2 -- ./a.out
#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#define OK(call) \
  ((call) == 0 ? (void)0 : (fprintf(stderr, "%s: %s\n", #call, ncclGetLastError(nullptr)), exit(1)))

constexpr int kCount = 10000, kBlocks = 4, kRounds = 3;

// Each rank sums its share of the elements, and writes the sums to all.
__global__ void all_reduce(ncclDevComm comm, const float* own) {
  ncclWindow_t window = ncclFindWindow(ncclCoopCta(), comm, own);
  ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
  int first = (comm.rank * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  for (int at = first; at < kCount; at += comm.nRanks * gridDim.x * blockDim.x) {
    float sum = 0;
    for (int peer = 0; peer < comm.nRanks; peer++) sum += ((float*)ncclGetLsaPointer(window, 0, peer))[at];
    for (int peer = 0; peer < comm.nRanks; peer++) ((float*)ncclGetPeerPointer(window, 0, peer))[at] = sum;
  }
  barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

struct Rank {
  float* buffer;
  cudaStream_t stream;
  ncclWindow_t window;
  ncclDevComm device;
};

int main() {
  int count;
  OK(cudaGetDeviceCount(&count));
  std::vector<ncclComm_t> comms(count);
  std::vector<Rank> ranks(count);
  OK(ncclCommInitAll(comms.data(), count, nullptr));
#ifdef NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
#else
  ncclDevCommRequirements requirements = {};
#endif
  requirements.lsaBarrierCount = kBlocks;
  OK(ncclGroupStart());
  for (int r = 0; r < count; r++) {
    std::vector<float> values(kCount, r + 1);
    OK(cudaSetDevice(r));
    OK(cudaStreamCreateWithFlags(&ranks[r].stream, cudaStreamNonBlocking));
    OK(ncclMemAlloc((void**)&ranks[r].buffer, kCount * sizeof(float)));
    OK(cudaMemcpy(ranks[r].buffer, values.data(), kCount * sizeof(float), cudaMemcpyDefault));
    OK(ncclCommWindowRegister(comms[r], ranks[r].buffer, kCount * sizeof(float), &ranks[r].window, 0));
    OK(ncclDevCommCreate(comms[r], &requirements, &ranks[r].device));
  }
  OK(ncclGroupEnd());

  float expected = (count + 1) / 2.0f;
  for (int round = 0; round < kRounds; round++, expected *= count) {
    for (int r = 0; r < count; r++) {
      OK(cudaSetDevice(r));
      all_reduce<<<kBlocks, 256, 0, ranks[r].stream>>>(ranks[r].device, ranks[r].buffer);
    }
  }
  for (Rank& rank : ranks) OK(cudaStreamSynchronize(rank.stream));
  for (int r = 0; r < count; r++) {
    std::vector<float> values(kCount);
    OK(cudaMemcpy(values.data(), ranks[r].buffer, kCount * sizeof(float), cudaMemcpyDefault));
    OK(values != std::vector<float>(kCount, expected));
    OK(ncclDevCommDestroy(comms[r], &ranks[r].device));
    OK(ncclCommDestroy(comms[r]));
  }
  printf("%d ranks, NCCL %d's headers: ok\n", count, NCCL_VERSION_CODE);
}
