// Lanes, memory ordering and conversions on NVIDIA GPUs (sm_70 and later).
//
// Device code reaches global memory only through these functions, by address, so that the simulator
// sees every access.
#pragma once

#define UNISONO_DEVICE __device__ __forceinline__
#define UNISONO_DEVICE_OUTLINED __device__ __noinline__
#define UNISONO_DEVICE_LOOP UNISONO_DEVICE
#define UNISONO_SHARED __shared__
#define UNISONO_UNROLL _Pragma("unroll")
#define UNISONO_NO_UNROLL _Pragma("unroll 1")

// Opens a kernel's definition. Every kernel takes one struct, which its body knows as `args`.
#define UNISONO_KERNEL(name, Args, most_threads) \
  extern "C" __global__ void __launch_bounds__(most_threads, 1) name(const __grid_constant__ Args args)

#define UNISONO_NATIVE_LEAST 1
#if __CUDA_ARCH__ >= 900 || \
    (__CUDA_ARCH__ == 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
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
UNISONO_DEVICE u64 ballot(bool vote) { return __ballot_sync(~0u, vote); }
UNISONO_DEVICE u32 first_in_wave(u32 value) { return __shfl_sync(~0u, value, 0); }
// The value of the lane whose number differs in the bits of `distance`.
UNISONO_DEVICE float of_partner(float value, u32 distance) { return __shfl_xor_sync(~0u, value, distance); }

UNISONO_DEVICE void sync_wave() { __syncwarp(); }

// The same for the block's `team`th run of so many threads. The block must first have passed `start_teams`,
// which is also a barrier.
UNISONO_DEVICE void start_teams() { __syncthreads(); }
UNISONO_DEVICE bool team_any(u32 team, u32 threads, bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(u32(vote)), "r"(team + 1), "r"(threads)
      : "memory");
  return any;
}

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

UNISONO_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Lets an outlined function use the quicker instructions for shared memory.
UNISONO_DEVICE void assume_shared(const void* pointer) { __builtin_assume(__isShared(pointer)); }

// Ordinary accesses, naturally aligned.
template <class T>
UNISONO_DEVICE T load(u64 address) {
  return *static_cast<const T*>(__cvta_global_to_generic(address));
}

template <class T>
UNISONO_DEVICE void store(u64 address, T value) {
  *static_cast<T*>(__cvta_global_to_generic(address)) = value;
}

// An aligned word, of which only what lies in the `bytes` from `first` on means anything.
UNISONO_DEVICE u32 load_word_within(u64 address, u64, u32) { return load<u32>(address); }

// A word of the kernel's argument, at another address in each lane. The constant cache would serve them in
// turn.
UNISONO_DEVICE u64 load_argument(const u64* word) {
  u64 value;
  asm volatile("ld.u64 %0, [%1];" : "=l"(value) : "l"(word));
  return value;
}

// These do nothing unless `is_active`, and take no branch for that. Data that streams is the first to leave
// the caches.
#define UNISONO_LOAD_IF(instruction)                                                                    \
  asm volatile("{ .reg .pred a; setp.ne.u32 a, %5, 0; @a " instruction ".v4.u32 {%0,%1,%2,%3}, [%4]; }" \
               : "+r"(row[0]), "+r"(row[1]), "+r"(row[2]), "+r"(row[3])                                 \
               : "l"(address), "r"(u32(is_active))                                                      \
               : "memory")
#define UNISONO_STORE_IF(instruction)                                                                     \
  asm volatile("{ .reg .pred a; setp.ne.u32 a, %5, 0; @a " instruction                                    \
               ".v4.u32 [%4], {%0,%1,%2,%3}; }" ::"r"(data.word[0]),                                      \
               "r"(data.word[1]), "r"(data.word[2]), "r"(data.word[3]), "l"(address), "r"(u32(is_active)) \
               : "memory")

template <bool kStreams>
UNISONO_DEVICE void load_if(bool is_active, u64 address, u32 (&row)[4]) {
  if constexpr (kStreams) UNISONO_LOAD_IF("ld.global.cs");
  if constexpr (!kStreams) UNISONO_LOAD_IF("ld.global.L1::no_allocate");
}

template <bool kStreams>
UNISONO_DEVICE void store_if(bool is_active, u64 address, Vector data) {
  if constexpr (kStreams) UNISONO_STORE_IF("st.global.cs");
  if constexpr (!kStreams) UNISONO_STORE_IF("st.global");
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

// Follows a relaxed load of `address`, and acquires what that has seen. Loops poll without, since acquiring
// empties the multiprocessor's cache.
UNISONO_DEVICE void acquire(u64 address) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.acquire.sys;" ::: "memory");
#else
  load_acquire(address);
#endif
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

// Relaxed, on memory of this device. All but the first return the old value.
UNISONO_DEVICE void add(u64 address, u64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}
UNISONO_DEVICE u64 fetch_add(u64 address, u64 value) {
  u64 old;
  asm volatile("atom.relaxed.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(old)
               : "l"(address), "l"(value)
               : "memory");
  return old;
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

// A packet that also vouches for the sender's earlier kernels and finished reads, to whoever acquires it.
UNISONO_DEVICE void store_packet_after_reads(u64 address, Vector packet) { store_packet(address, packet); }

// Leaves `row` as it is unless `is_active`, and takes no branch for that.
UNISONO_DEVICE void load_packet_if(bool is_active, u64 address, u32 (&row)[4]) {
  UNISONO_LOAD_IF("ld.volatile.global");
}

UNISONO_DEVICE void store_packet_if(bool is_active, u64 address, Vector data) {
  UNISONO_STORE_IF("st.volatile.global");
}

// The whole wave calls these together, with no branch that parts its lanes since it last met. Each run of
// eight lanes covers one aligned 128-byte line and agrees on `is_active`; its last lane holds the flag. A
// load that sees the new flag sees the whole new line, but only on one GPU and over NVLink.
UNISONO_DEVICE void load_line(bool is_active, u64 address, u32 (&share)[4]) {
  load_packet_if(is_active, address, share);
}

UNISONO_DEVICE void store_line(bool is_active, u64 address, Vector share) {
  store_packet_if(is_active, address, share);
}

#undef UNISONO_LOAD_IF
#undef UNISONO_STORE_IF

// The low word of (high:low) >> shift, for a shift under 32.
UNISONO_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) { return __funnelshift_r(low, high, shift); }

UNISONO_DEVICE u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
UNISONO_DEVICE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

// It ignores NaN, and puts -0 below +0.
UNISONO_DEVICE float least(float a, float b) { return fminf(a, b); }

// Correctly rounded.
UNISONO_DEVICE float square_root(float value) { return __fsqrt_rn(value); }

// `a * b + c`, rounded once.
UNISONO_DEVICE float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
UNISONO_DEVICE double fused(double a, double b, double c) { return __fma_rn(a, b, c); }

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

#if __CUDA_ARCH__ >= 800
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
#else
UNISONO_DEVICE u32 narrow_f16(FloatPair wide) {
  u32 pair;
  asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(pair)
      : "f"(wide.low), "f"(wide.high));
  return pair;
}

UNISONO_DEVICE u32 narrow_bfloat(float value) {
  const u32 bits = bits_of(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

UNISONO_DEVICE u32 narrow_bf16(FloatPair wide) {
  return narrow_bfloat(wide.low) | narrow_bfloat(wide.high) << 16;
}
#endif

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
