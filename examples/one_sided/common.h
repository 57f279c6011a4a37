// What the examples share: starting a PE on a GPU, and checking the runtime's calls.
#pragma once

#include <nvshmem.h>
#include <nvshmemx.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#if defined(__HIP__)
#define cudaDeviceSynchronize hipDeviceSynchronize
#define cudaError_t hipError_t
#define cudaErrorMemoryAllocation hipErrorOutOfMemory
#define cudaFuncAttributes hipFuncAttributes
#define cudaFuncGetAttributes hipFuncGetAttributes
#define cudaGetDeviceCount hipGetDeviceCount
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaMemcpy hipMemcpy
#define cudaMemcpyDeviceToHost hipMemcpyDeviceToHost
#define cudaMemcpyHostToDevice hipMemcpyHostToDevice
#define cudaSetDevice hipSetDevice
#define cudaSuccess hipSuccess
#endif

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "PE %d: %s\n", nvshmem_my_pe(), cudaGetErrorString(status));
  nvshmem_global_exit(1);
}

// Deals the GPUs out to the PEs of this machine.
inline void start() {
  nvshmem_init();
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(nvshmem_team_my_pe(NVSHMEMX_TEAM_NODE) % gpus));
}

template <class T>
T* symmetric_zeros(size_t count) {
  T* array = static_cast<T*>(nvshmem_calloc(count, sizeof(T)));
  if (!array) check(cudaErrorMemoryAllocation);
  return array;
}

template <class T>
void upload(T* array, const std::vector<T>& values) {
  check(cudaMemcpy(array, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());
}

template <class T>
std::vector<T> download(const T* array, size_t count) {
  std::vector<T> values(count);
  check(cudaMemcpy(values.data(), array, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

// Gives the program's exit status.
inline int finish(const char* name, size_t wrong, size_t all) {
  std::printf("%s, PE %d of %d: %zu of %zu values wrong\n", name, nvshmem_my_pe(), nvshmem_n_pes(), wrong,
              all);
  nvshmem_finalize();
  return wrong != 0;
}
