// The operations of cuda.h on AMD GPUs: gfx90a, gfx942, gfx950 and gfx1100.
//
// Orderings are the compiler's own atomics and fences, so cache control is that of LLVM's AMDGPU memory model
// for each target. At system scope they hold only in fine-grained or uncached memory, which the host sees to.
//
// A wave's lanes share one program counter. A lane that spins holds up all the others, so it may wait only
// for another wave.
#pragma once

#if !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__gfx90a__) && !defined(__gfx942__) && \
    !defined(__gfx950__) && !defined(__gfx1100__)
#error "of AMD's GPUs, unisono supports gfx90a, gfx942, gfx950 and gfx1100"
#endif

#define UNISONO_DEVICE __attribute__((device, always_inline)) inline
#define UNISONO_DEVICE_OUTLINED __attribute__((device, noinline))
// A loop that wants all registers. Inlined, it would spill what its caller keeps.
#define UNISONO_DEVICE_LOOP UNISONO_DEVICE_OUTLINED
#define UNISONO_SHARED __attribute__((shared))
#define UNISONO_UNROLL _Pragma("unroll")
#define UNISONO_NO_UNROLL _Pragma("nounroll")

// The body reads its arguments where the launch put them. A reference to the parameter itself would make each
// lane copy all of it to its stack.
#define UNISONO_KERNEL(name, Args, most_threads) UNISONO_KERNEL_EXPANDED(name, Args, most_threads)
#define UNISONO_KERNEL_EXPANDED(name, Args, most_threads)                                            \
  static UNISONO_DEVICE void name##_body(const Args& args);                                          \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, most_threads))) void name(Args) { \
    name##_body(*static_cast<const Args*>(::unisono::arch::detail::arguments()));                    \
  }                                                                                                  \
  static UNISONO_DEVICE void name##_body(const Args& args)

namespace unisono::arch {

#if defined(__gfx1100__)
constexpr u32 kWave = 32;
#else
constexpr u32 kWave = 64;
#endif

namespace detail {

using Words = u32 __attribute__((ext_vector_type(4)));

UNISONO_DEVICE const void* arguments() { return (const void*)__builtin_amdgcn_kernarg_segment_ptr(); }

template <class T>
UNISONO_DEVICE __attribute__((address_space(1))) T* global(u64 address) {
  return (__attribute__((address_space(1))) T*)address;
}

// The type in which a value crosses address spaces, which a struct cannot.
template <class T>
struct Carried {
  using As = T;
};
template <>
struct Carried<Vector> {
  using As = Words;
};

// For blocks of one to three dimensions.
UNISONO_DEVICE u32 flat_thread() {
  const u32 row = __builtin_amdgcn_workitem_id_y() +
                  __builtin_amdgcn_workgroup_size_y() * __builtin_amdgcn_workitem_id_z();
  return __builtin_amdgcn_workitem_id_x() + __builtin_amdgcn_workgroup_size_x() * row;
}

UNISONO_DEVICE u32 block_threads() {
  return __builtin_amdgcn_workgroup_size_x() * __builtin_amdgcn_workgroup_size_y() *
         __builtin_amdgcn_workgroup_size_z();
}

// Waits until this wave's loads and stores have been performed.
UNISONO_DEVICE void drain() {
#if defined(__gfx1100__)
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)\n\ts_waitcnt_vscnt null, 0x0" ::: "memory");
#elif defined(__HIP_DEVICE_COMPILE__)
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory");
#endif
}

// The model has a wait follow the cache's write-back. Clang 22 drops it where it sees no access under way.
UNISONO_DEVICE void release() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  drain();
}

UNISONO_DEVICE u32 narrow_bfloat(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace detail

UNISONO_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
UNISONO_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
UNISONO_DEVICE u32 block_size() { return __builtin_amdgcn_workgroup_size_x(); }
// The hardware counts a grid in threads.
UNISONO_DEVICE u32 grid_size() { return __builtin_amdgcn_grid_size_x() / block_size(); }

// A bit for each running lane that votes for it.
UNISONO_DEVICE u64 ballot(bool vote) {
#if defined(__gfx1100__)
  return __builtin_amdgcn_ballot_w32(vote);
#else
  return __builtin_amdgcn_ballot_w64(vote);
#endif
}

UNISONO_DEVICE u32 lane_index() { return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)); }
UNISONO_DEVICE u64 running_lanes() { return ballot(true); }
UNISONO_DEVICE void sync_running_lanes() { __builtin_amdgcn_wave_barrier(); }

}  // namespace unisono::arch

#include "unisono/arch/lanes.h"

namespace unisono::arch {

UNISONO_DEVICE u32 first_in_wave(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
UNISONO_DEVICE float of_partner(float value, u32 distance) {
  const int bits = __builtin_bit_cast(int, value);
  return __builtin_bit_cast(float, __builtin_amdgcn_ds_bpermute(4 * (lane_index() ^ distance), bits));
}

// A release waits only for its own wave's accesses. So that one lane can then signal for the whole block,
// each wave drains its own first.
UNISONO_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  detail::drain();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Each wave leaves its vote in a byte of its own. The second barrier keeps it from the next vote.
UNISONO_DEVICE bool block_any(bool vote) {
  static UNISONO_SHARED bool votes[1024 / 32];
  votes[detail::flat_thread() / kWave] = wave_any(vote);
  sync_block();
  bool any = false;
  UNISONO_NO_UNROLL
  for (u32 wave = 0; wave * kWave < detail::block_threads(); wave++) any |= votes[wave];
  sync_block();
  return first_in_wave(any);
}

UNISONO_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

// The hardware has one barrier for a block, so a team's waves meet in shared memory. Each counts the meetings
// that it has come to, above its last two votes.
namespace detail {
UNISONO_DEVICE u32* arrivals() {
  static UNISONO_SHARED u32 words[1024 / 32];
  return words;
}
}  // namespace detail

UNISONO_DEVICE void start_teams() {
  detail::arrivals()[thread_index() / kWave] = 0;
  sync_block();
}

UNISONO_DEVICE bool team_any(u32 team, u32 threads, bool vote) {
  u32 *const own = detail::arrivals() + thread_index() / kWave, *const first = detail::arrivals() +
                                                                               team * (threads / kWave);
  const u32 last = __hip_atomic_load(own, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  const u32 meeting = (last & ~3u) + 4, bit = 1u << (meeting >> 2 & 1);
  const u32 arrival = meeting | (last & 3 & ~bit) | (wave_any(vote) ? bit : 0);
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  detail::drain();
  __hip_atomic_store(own, arrival, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
  u32 seen;
  do {
    seen = __hip_atomic_load(first + lane_index() % (threads / kWave), __ATOMIC_RELAXED,
                             __HIP_MEMORY_SCOPE_WORKGROUP);
  } while (wave_any(i32(seen - meeting) < 0));
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  return wave_any(seen & bit);
}

// Leaves the compute unit and the memory to other waves for some 64 cycles.
UNISONO_DEVICE void pause() { __builtin_amdgcn_s_sleep(1); }

UNISONO_DEVICE void sleep() { __builtin_amdgcn_s_sleep(127); }
UNISONO_DEVICE void trap() { __builtin_trap(); }

// The constant-rate clock, which runs at 25 MHz on gfx90a and at 100 MHz on the others.
UNISONO_DEVICE u64 nanoseconds() {
#if defined(__gfx1100__)
  constexpr u32 kGetRealTime = 0x83;
  return 10 * __builtin_amdgcn_s_sendmsg_rtnl(kGetRealTime);
#elif defined(__gfx90a__)
  return 40 * __builtin_amdgcn_s_memrealtime();
#else
  return 10 * __builtin_amdgcn_s_memrealtime();
#endif
}

// A stream's kernels never overlap.
UNISONO_DEVICE void await_previous_kernel() {}
UNISONO_DEVICE void admit_next_kernel() {}

template <class T>
UNISONO_DEVICE T load(u64 address) {
  const auto carried = *detail::global<typename detail::Carried<T>::As>(address);
  return __builtin_bit_cast(T, carried);
}

template <class T>
UNISONO_DEVICE void store(u64 address, T value) {
  using Carried = typename detail::Carried<T>::As;
  *detail::global<Carried>(address) = __builtin_bit_cast(Carried, value);
}

UNISONO_DEVICE u32 load_word_within(u64 address, u64, u32) { return load<u32>(address); }
UNISONO_DEVICE u64 load_argument(const u64* word) { return *word; }

// A hint for the caches would take a branch in each row.
template <bool>
UNISONO_DEVICE void load_if(bool is_active, u64 address, u32 (&row)[4]) {
  if (!is_active) return;
  const Vector loaded = load<Vector>(address);
  for (u32 i = 0; i < 4; i++) row[i] = loaded.word[i];
}
template <bool>
UNISONO_DEVICE void store_if(bool is_active, u64 address, Vector data) {
  if (is_active) store<Vector>(address, data);
}

UNISONO_DEVICE u64 load_relaxed(u64 address) {
  return __atomic_load_n(detail::global<u64>(address), __ATOMIC_RELAXED);
}

UNISONO_DEVICE u64 load_acquire(u64 address) {
  return __atomic_load_n(detail::global<u64>(address), __ATOMIC_ACQUIRE);
}

UNISONO_DEVICE void store_relaxed(u64 address, u64 value) {
  __atomic_store_n(detail::global<u64>(address), value, __ATOMIC_RELAXED);
}

UNISONO_DEVICE void store_release(u64 address, u64 value) {
  detail::release();
  store_relaxed(address, value);
}

UNISONO_DEVICE void fence() {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
  detail::drain();
}

// The block's loads were drained at its barrier.
UNISONO_DEVICE void store_after_reads(u64 address, u64 value) { store_relaxed(address, value); }

UNISONO_DEVICE u64 fetch_add(u64 address, u64 value) {
  return __hip_atomic_fetch_add(detail::global<u64>(address), value, __ATOMIC_RELAXED,
                                __HIP_MEMORY_SCOPE_AGENT);
}
UNISONO_DEVICE void add(u64 address, u64 value) { fetch_add(address, value); }
UNISONO_DEVICE u64 fetch_min(u64 address, u64 value) {
  return __hip_atomic_fetch_min(detail::global<u64>(address), value, __ATOMIC_RELAXED,
                                __HIP_MEMORY_SCOPE_AGENT);
}

// No atomic access is wider than 8 bytes, and the compiler would wait after each volatile one.
UNISONO_DEVICE Vector load_packet(u64 address) {
  const u64 low = load_relaxed(address), high = load_relaxed(address + 8);
  return {{u32(low), u32(low >> 32), u32(high), u32(high >> 32)}};
}

UNISONO_DEVICE void store_packet(u64 address, Vector packet) {
  store_relaxed(address, packet.word[0] | u64(packet.word[1]) << 32);
  store_relaxed(address + 8, packet.word[2] | u64(packet.word[3]) << 32);
}

// A kernel's end makes its writes visible only to its own GPU, so vouching for them takes a release.
UNISONO_DEVICE void store_packet_after_reads(u64 address, Vector packet) {
  detail::release();
  store_packet(address, packet);
}

UNISONO_DEVICE void acquire(u64) { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }

UNISONO_DEVICE void load_packet_if(bool is_active, u64 address, u32 (&packet)[4]) {
  if (!is_active) return;
  const Vector loaded = load_packet(address);
  for (u32 i = 0; i < 4; i++) packet[i] = loaded.word[i];
}
UNISONO_DEVICE void store_packet_if(bool is_active, u64 address, Vector packet) {
  if (is_active) store_packet(address, packet);
}

// AMD does not say that 128 bytes arrive whole on any link, so no plan with lines is ever selected.
UNISONO_DEVICE void load_line(bool, u64, u32 (&)[4]) { __builtin_trap(); }
UNISONO_DEVICE void store_line(bool, u64, Vector) { __builtin_trap(); }

UNISONO_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return __builtin_amdgcn_alignbit(high, low, shift);
}

// Correctly rounded.
UNISONO_DEVICE float square_root(float value) { return __builtin_sqrtf(value); }

// `a * b + c`, rounded once.
UNISONO_DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
UNISONO_DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

UNISONO_DEVICE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
UNISONO_DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
UNISONO_DEVICE double double_from_bits(u64 bits) { return __builtin_bit_cast(double, bits); }
UNISONO_DEVICE u64 bits_of(double value) { return __builtin_bit_cast(u64, value); }

UNISONO_DEVICE FloatPair widen_f16(u32 pair) {
  return {float(__builtin_bit_cast(_Float16, u16(pair))),
          float(__builtin_bit_cast(_Float16, u16(pair >> 16)))};
}

// The empty statement keeps the compiler from folding a product into the conversion, which would round once
// where the host rounds twice.
UNISONO_DEVICE u32 narrow_f16(FloatPair wide) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm("" : "+v"(wide.low), "+v"(wide.high));
#endif
  return __builtin_bit_cast(u16, _Float16(wide.low)) | u32(__builtin_bit_cast(u16, _Float16(wide.high)))
                                                           << 16;
}

UNISONO_DEVICE u32 narrow_bf16(FloatPair wide) {
  return detail::narrow_bfloat(wide.low) | detail::narrow_bfloat(wide.high) << 16;
}

}  // namespace unisono::arch
