// A mixture of experts: each PE sends its tokens to the experts that they chose, and combines the answers.
//
// Build and run it as stencil.cu says. A warp moves each token with a put that signals, so a PE learns that
// everything has come by counting, and no step needs a barrier or the host.
#include "common.h"

constexpr int kTokens = 96, kHidden = 256, kChoices = 2, kExpertsPerPe = 4, kLayers = 3;
constexpr int kRoutes = kTokens * kChoices;
constexpr int kWarp = unisono::arch::kWave, kBlocks = 4, kThreads = 256;

// The stand-ins for a router and for the experts keep to small whole numbers, which floats hold exactly.
__host__ __device__ int choose(int layer, int pe, int route, int pes) {
  return (unsigned(layer * 977 + pe * 131 + route) * 2654435761u >> 16) % (pes * kExpertsPerPe);
}

__host__ __device__ float apply(int expert, float value) { return value * (expert % 3 + 1) + expert; }
__host__ __device__ float weight(int choice) { return choice == 0 ? 2 : -1; }

// A token on its way, with what its expert must know.
struct alignas(16) Message {
  int route, expert;
  alignas(16) float values[kHidden];
};

// All symmetric. Counters are kept by layer, so none is ever reset.
struct Exchange {
  Message* outbox;     // By route.
  Message* inbox;      // By sender, and then in the order of sending.
  float* answers;      // By route.
  int* sent;           // To each PE.
  uint64_t* promised;  // By each PE: one more than the number of its messages.
  uint64_t* arrived;   // From each PE.
  uint64_t* answered;
};

__device__ int warp_in_grid() { return (blockIdx.x * blockDim.x + threadIdx.x) / kWarp; }
constexpr int kWarps = kBlocks * kThreads / kWarp;

__global__ void dispatch(Exchange exchange, const float* tokens, int layer) {
  const int own = nvshmem_my_pe(), pes = nvshmem_n_pes(), lane = threadIdx.x % kWarp;
  for (int route = warp_in_grid(); route < kRoutes; route += kWarps) {
    const int expert = choose(layer, own, route, pes), owner = expert / kExpertsPerPe;
    Message& message = exchange.outbox[route];
    for (int at = lane; at < kHidden; at += kWarp)
      message.values[at] = tokens[route / kChoices * kHidden + at];
    int place = 0;
    if (lane == 0) {
      message.route = route;
      message.expert = expert;
      place = atomicAdd(exchange.sent + layer * pes + owner, 1);
    }
    place = unisono::arch::first_in_wave(place);
    nvshmemx_putmem_signal_nbi_warp(exchange.inbox + (layer * pes + own) * kRoutes + place, &message,
                                    sizeof message, exchange.arrived + layer * pes + own, 1,
                                    NVSHMEM_SIGNAL_ADD, owner);
  }
}

__global__ void run_experts(Exchange exchange, int layer) {
  const int own = nvshmem_my_pe(), pes = nvshmem_n_pes(), lane = threadIdx.x % kWarp;
  // Every block tells every PE the same count, so that none depends on another block's running.
  for (int pe = threadIdx.x; pe < pes; pe += blockDim.x) {
    nvshmemx_signal_op(exchange.promised + layer * pes + own, exchange.sent[layer * pes + pe] + 1,
                       NVSHMEM_SIGNAL_SET, pe);
  }
  __syncthreads();
  for (int sender = 0; sender < pes; sender++) {
    const int from = layer * pes + sender;
    const int count = int(nvshmem_signal_wait_until(exchange.promised + from, NVSHMEM_CMP_NE, 0)) - 1;
    nvshmem_signal_wait_until(exchange.arrived + from, NVSHMEM_CMP_EQ, count);
    for (int place = warp_in_grid(); place < count; place += kWarps) {
      Message& message = exchange.inbox[from * kRoutes + place];
      for (int at = lane; at < kHidden; at += kWarp)
        message.values[at] = apply(message.expert, message.values[at]);
      nvshmemx_float_put_signal_nbi_warp(exchange.answers + message.route * kHidden, message.values, kHidden,
                                         exchange.answered + layer, 1, NVSHMEM_SIGNAL_ADD, sender);
    }
  }
}

__global__ void combine(Exchange exchange, float* tokens, int layer) {
  if (threadIdx.x == 0) nvshmem_signal_wait_until(exchange.answered + layer, NVSHMEM_CMP_EQ, kRoutes);
  __syncthreads();
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < kTokens * kHidden;
       index += kBlocks * kThreads) {
    float sum = 0;
    for (int choice = 0; choice < kChoices; choice++) {
      sum += weight(choice) *
             exchange.answers[(index / kHidden * kChoices + choice) * kHidden + index % kHidden];
    }
    tokens[index] = sum;
  }
}

float on_the_host(float value, int pe, int token, int pes) {
  for (int layer = 0; layer < kLayers; layer++) {
    float sum = 0;
    for (int choice = 0; choice < kChoices; choice++) {
      sum += weight(choice) * apply(choose(layer, pe, token * kChoices + choice, pes), value);
    }
    value = sum;
  }
  return value;
}

int main() {
  start();
  const int own = nvshmem_my_pe(), pes = nvshmem_n_pes();
  std::vector<float> initial(kTokens * kHidden);
  for (size_t index = 0; index < initial.size(); index++) initial[index] = (index * 7 + own * 13) % 101;
  float* tokens = symmetric_zeros<float>(initial.size());
  upload(tokens, initial);
  const Exchange exchange = {
      symmetric_zeros<Message>(kRoutes),         symmetric_zeros<Message>(kLayers * pes * kRoutes),
      symmetric_zeros<float>(kRoutes * kHidden), symmetric_zeros<int>(kLayers * pes),
      symmetric_zeros<uint64_t>(kLayers * pes),  symmetric_zeros<uint64_t>(kLayers * pes),
      symmetric_zeros<uint64_t>(kLayers)};

  // A kernel's first launch loads it, which waits for running kernels, so all are loaded before any can wait.
  for (const void* kernel : {(const void*)dispatch, (const void*)run_experts, (const void*)combine}) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel));
  }
  for (int layer = 0; layer < kLayers; layer++) {
    dispatch<<<kBlocks, kThreads>>>(exchange, tokens, layer);
    run_experts<<<kBlocks, kThreads>>>(exchange, layer);
    combine<<<kBlocks, kThreads>>>(exchange, tokens, layer);
  }
  check(cudaGetLastError());
  check(cudaDeviceSynchronize());

  const std::vector<float> found = download(tokens, initial.size());
  size_t wrong = 0;
  for (size_t index = 0; index < found.size(); index++) {
    wrong += found[index] != on_the_host(initial[index], own, index / kHidden, pes);
  }
  return finish("experts", wrong, found.size());
}
