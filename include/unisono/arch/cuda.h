// Lanes, memory ordering and conversions on NVIDIA GPUs (sm_80 and later).
//
// Device code reaches global memory only through these functions, by address, so that the simulator
// sees every access.
#pragma once

#define UNISONO_DEVICE __device__ __forceinline__
#define UNISONO_DEVICE_OUTLINED __device__ __noinline__
#define UNISONO_SHARED __shared__
#define UNISONO_UNROLL _Pragma("unroll")
#define UNISONO_NO_UNROLL _Pragma("unroll 1")

// Opens a kernel's definition. Every kernel takes one struct, which its body knows as `args`.
#define UNISONO_KERNEL(name, Args, most_threads) \
  extern "C" __global__ void __launch_bounds__(most_threads, 1) name(const __grid_constant__ Args args)

#if __CUDA_ARCH__ >= 890
#define UNISONO_NATIVE_FP8 1
#endif

namespace unisono::arch {

constexpr u32 kWave = 32;

UNISONO_DEVICE u32 thread_index() { return threadIdx.x; }
UNISONO_DEVICE u32 block_index() { return blockIdx.x; }
UNISONO_DEVICE u32 block_size() { return blockDim.x; }
UNISONO_DEVICE u32 grid_size() { return gridDim.x; }

// Every thread of the block, or every lane of the wave, must reach these.
UNISONO_DEVICE void sync_block() { __syncthreads(); }
UNISONO_DEVICE bool block_any(bool vote) { return __syncthreads_or(vote); }
UNISONO_DEVICE bool wave_any(bool vote) { return __any_sync(~0u, vote); }
UNISONO_DEVICE u32 first_in_wave(u32 value) { return __shfl_sync(~0u, value, 0); }

// Called once in each turn of a loop that polls.
UNISONO_DEVICE void pause() {}

// For a wait that may take seconds.
UNISONO_DEVICE void sleep() { __nanosleep(20000); }

// Ends the kernel in an error, which its context keeps.
UNISONO_DEVICE void trap() { __trap(); }

// A clock that all of a GPU's multiprocessors share.
UNISONO_DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time)::"memory");
  return time;
}

// A kernel that was launched to overlap the one before it touches no global memory until this returns.
UNISONO_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The same, once `value` has been computed. Without the branch, the assembler would wait first.
UNISONO_DEVICE void await_previous_kernel_after(u64 value) {
  if (value == 0x9e3779b97f4a7c15ull) __nanosleep(1);
  await_previous_kernel();
}

UNISONO_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Ordinary accesses, naturally aligned.
template <class T>
UNISONO_DEVICE T load(u64 address) {
  return *static_cast<const T*>(__cvta_global_to_generic(address));
}

template <class T>
UNISONO_DEVICE void store(u64 address, T value) {
  *static_cast<T*>(__cvta_global_to_generic(address)) = value;
}

// For data that should be the first to leave the caches.
UNISONO_DEVICE Vector load_streaming(u64 address) {
  Vector data;
  asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(data.word[0]), "=r"(data.word[1]), "=r"(data.word[2]), "=r"(data.word[3])
               : "l"(address)
               : "memory");
  return data;
}

UNISONO_DEVICE void store_streaming(u64 address, Vector data) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(data.word[0]),
               "r"(data.word[1]), "r"(data.word[2]), "r"(data.word[3])
               : "memory");
}

UNISONO_DEVICE u64 load_relaxed(u64 address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

UNISONO_DEVICE u64 load_acquire(u64 address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

UNISONO_DEVICE void store_relaxed(u64 address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

UNISONO_DEVICE void store_release(u64 address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Orders everything before it against everything after it, a store against a load too.
UNISONO_DEVICE void fence() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Says "I have finished reading", and vouches for no write. A load whose value was used before a block
// barrier has been performed, so this needs no fence.
UNISONO_DEVICE void store_after_reads(u64 address, u64 value) { store_relaxed(address, value); }

// Relaxed, on memory of this device. Both return the old value.
UNISONO_DEVICE u64 fetch_add(u64 address, u64 value) {
  return atomicAdd(reinterpret_cast<u64*>(address), value);
}
UNISONO_DEVICE u64 fetch_min(u64 address, u64 value) {
  return atomicMin(reinterpret_cast<u64*>(address), value);
}

// Relaxed. Each 8-byte half of a packet arrives whole.
UNISONO_DEVICE Vector load_packet(u64 address) {
  Vector packet;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(packet.word[0]), "=r"(packet.word[1]), "=r"(packet.word[2]), "=r"(packet.word[3])
               : "l"(address)
               : "memory");
  return packet;
}

UNISONO_DEVICE void store_packet(u64 address, Vector packet) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(address), "r"(packet.word[0]),
               "r"(packet.word[1]), "r"(packet.word[2]), "r"(packet.word[3])
               : "memory");
}

// A packet that also vouches for the sender's earlier kernels and finished reads, and its partner.
UNISONO_DEVICE void store_packet_after_reads(u64 address, Vector packet) { store_packet(address, packet); }

UNISONO_DEVICE Vector load_packet_acquire(u64 address) {
  Vector packet;
  asm volatile("ld.acquire.sys.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(packet.word[0]), "=r"(packet.word[1]), "=r"(packet.word[2]), "=r"(packet.word[3])
               : "l"(address)
               : "memory");
  return packet;
}

// The whole wave calls these together. Each run of eight lanes covers one aligned 128-byte line and agrees
// on `active`; its last lane holds the flag. A load that sees the new flag sees the whole new line, but
// only on one GPU and over NVLink.
UNISONO_DEVICE Vector load_line(u64 address, bool active) {
  __syncwarp();
  return active ? load_packet(address) : Vector{};
}

UNISONO_DEVICE void store_line(u64 address, Vector share, bool active) {
  __syncwarp();
  if (active) store_packet(address, share);
}

// The low word of (high:low) >> shift, for a shift under 32.
UNISONO_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

UNISONO_DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
UNISONO_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
UNISONO_DEVICE double double_from_bits(u64 bits) { return __longlong_as_double(bits); }
UNISONO_DEVICE u64 bits_of(double value) { return __double_as_longlong(value); }

// Conversions take pairs, low element first, and round to nearest even.
UNISONO_DEVICE FloatPair widen_f16(u32 pair) {
  FloatPair wide;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(wide.low), "=f"(wide.high)
      : "r"(pair));
  return wide;
}

UNISONO_DEVICE u32 narrow_f16(FloatPair wide) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}

UNISONO_DEVICE u32 narrow_bf16(FloatPair wide) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}

#ifdef UNISONO_NATIVE_FP8
UNISONO_DEVICE FloatPair widen_e4m3(u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return widen_f16(halves);
}

UNISONO_DEVICE u16 narrow_e4m3(FloatPair wide) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}

UNISONO_DEVICE u16 narrow_e5m2(FloatPair wide) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(wide.high), "f"(wide.low));
  return pair;
}
#endif

}  // namespace unisono::arch
