// What one-sided calls need of NVIDIA GPUs: any shape of launch, any kind of pointer, and system-wide
// atomics.
#pragma once

#if !defined(__CUDACC_RTC__)
#include <stdio.h>
#endif

#define UNISONO_CONSTANT __constant__

// For long code that is off the fast path. The assembler gives a function of its own as many registers as it
// likes, unless the kernel has launch bounds, and a block of 1,024 threads then fails to start. So only
// kernels that have bounds may ask for the shorter compilation that outlining gives.
#if defined(UNISONO_SHMEM_OUTLINE)
#define UNISONO_RARE inline UNISONO_DEVICE_OUTLINED
#else
#define UNISONO_RARE UNISONO_DEVICE
#endif

namespace unisono::arch {

// Whether the host can map all PEs' heaps into one range of addresses.
constexpr bool kHeapsAreEvenlySpaced = true;

// Positions in a launch of one to three dimensions, with x running fastest, as it does through a wave.
UNISONO_DEVICE u32 flat_thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
UNISONO_DEVICE u32 block_threads() { return blockDim.x * blockDim.y * blockDim.z; }
UNISONO_DEVICE u64 flat_block() {
  return blockIdx.x + gridDim.x * (blockIdx.y + u64(gridDim.y) * blockIdx.z);
}
UNISONO_DEVICE u64 grid_blocks() { return u64(gridDim.x) * gridDim.y * gridDim.z; }

// These are for a wave that has only its first `lanes`, all of which make the call.
UNISONO_DEVICE void sync_lanes(u32 lanes) { __syncwarp(~0u >> (kWave - lanes)); }
UNISONO_DEVICE bool any_lane(u32 lanes, bool vote) { return __any_sync(~0u >> (kWave - lanes), vote); }
UNISONO_DEVICE u64 first_lane(u32 lanes, u64 value) { return __shfl_sync(~0u >> (kWave - lanes), value, 0); }

// Runs `work`, which may wait for what other lanes of the wave do inside their own. Lanes advance
// independently here; where they do not, they must take turns.
template <class Work>
UNISONO_DEVICE void in_turn(Work work) {
  work();
}

// Ends the kernel, for a fault that there is no library to tell of.
UNISONO_DEVICE void stop(const char* message) {
  printf("unisono: %s\n", message);
  __trap();
}

#define UNISONO_LOAD(instruction)                                                                     \
  u64 value;                                                                                          \
  if (bytes == 1) asm volatile(instruction ".u8 %0, [%1];" : "=l"(value) : "l"(address) : "memory");  \
  if (bytes == 2) asm volatile(instruction ".u16 %0, [%1];" : "=l"(value) : "l"(address) : "memory"); \
  if (bytes == 4) asm volatile(instruction ".u32 %0, [%1];" : "=l"(value) : "l"(address) : "memory"); \
  if (bytes > 4) asm volatile(instruction ".u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");  \
  return value

#define UNISONO_STORE(instruction)                                                                  \
  if (bytes == 1) asm volatile(instruction ".u8 [%0], %1;" ::"l"(address), "l"(value) : "memory");  \
  if (bytes == 2) asm volatile(instruction ".u16 [%0], %1;" ::"l"(address), "l"(value) : "memory"); \
  if (bytes == 4) asm volatile(instruction ".u32 [%0], %1;" ::"l"(address), "l"(value) : "memory"); \
  if (bytes > 4) asm volatile(instruction ".u64 [%0], %1;" ::"l"(address), "l"(value) : "memory")

// Ordinary accesses through a pointer of the program's, which may lead to shared or local memory too.
UNISONO_DEVICE u64 load_any(u64 address, u32 bytes) { UNISONO_LOAD("ld"); }
UNISONO_DEVICE void store_any(u64 address, u32 bytes, u64 value) { UNISONO_STORE("st"); }

UNISONO_DEVICE Vector load_any(u64 address) {
  Vector data;
  asm volatile("ld.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(data.word[0]), "=r"(data.word[1]), "=r"(data.word[2]), "=r"(data.word[3])
               : "l"(address)
               : "memory");
  return data;
}

UNISONO_DEVICE void store_any(u64 address, Vector data) {
  asm volatile("st.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(data.word[0]), "r"(data.word[1]),
               "r"(data.word[2]), "r"(data.word[3])
               : "memory");
}

// Atomic accesses to a word of 1, 2, 4 or 8 bytes in global memory. They are relaxed unless they say
// otherwise.
UNISONO_DEVICE u64 load_word(u64 address, u32 bytes) { UNISONO_LOAD("ld.relaxed.sys.global"); }
UNISONO_DEVICE u64 acquire_word(u64 address, u32 bytes) { UNISONO_LOAD("ld.acquire.sys.global"); }
UNISONO_DEVICE void store_word(u64 address, u32 bytes, u64 value) { UNISONO_STORE("st.relaxed.sys.global"); }

#undef UNISONO_LOAD
#undef UNISONO_STORE

UNISONO_DEVICE void add_release(u64 address, u64 value) {
  asm volatile("red.release.sys.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

#define UNISONO_UPDATE(which, instruction, bits, kind)                        \
  if (op == shmem::Atomic::which) {                                           \
    asm volatile("atom.relaxed.sys.global." instruction bits " %0, [%1], %2;" \
                 : "=" kind(old)                                              \
                 : "l"(address), kind(value)                                  \
                 : "memory");                                                 \
  }

#define UNISONO_UPDATES(Word, bits, kind)                                                     \
  UNISONO_DEVICE Word update_word(shmem::Atomic op, u64 address, Word value, Word expected) { \
    Word old = 0;                                                                             \
    UNISONO_UPDATE(kSwap, "exch.b", bits, kind)                                               \
    UNISONO_UPDATE(kAdd, "add.u", bits, kind)                                                 \
    UNISONO_UPDATE(kAnd, "and.b", bits, kind)                                                 \
    UNISONO_UPDATE(kOr, "or.b", bits, kind)                                                   \
    UNISONO_UPDATE(kXor, "xor.b", bits, kind)                                                 \
    if (op == shmem::Atomic::kCompareSwap) {                                                  \
      asm volatile("atom.relaxed.sys.global.cas.b" bits " %0, [%1], %2, %3;"                  \
                   : "=" kind(old)                                                            \
                   : "l"(address), kind(expected), kind(value)                                \
                   : "memory");                                                               \
    }                                                                                         \
    return old;                                                                               \
  }

// Any operation that both reads and writes. It gives the old value.
UNISONO_UPDATES(u32, "32", "r")
UNISONO_UPDATES(u64, "64", "l")

#undef UNISONO_UPDATE
#undef UNISONO_UPDATES

// Orders earlier accesses ahead of later stores, for every observer.
UNISONO_DEVICE void order() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same, ahead of later loads too.
UNISONO_DEVICE void complete() { fence(); }

#if !defined(__CUDACC_RTC__)
// For the host. A copy from pageable memory may return before it has arrived.
template <class T>
int write_constant(const T& variable, const T& value) {
  const cudaError_t status = cudaMemcpyToSymbol(variable, &value, sizeof(T));
  return status != cudaSuccess ? status : cudaStreamSynchronize(cudaStreamLegacy);
}
#endif

}  // namespace unisono::arch
