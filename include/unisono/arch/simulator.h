// The operations of cuda.h on the CPU, for kernels that the simulated driver runs (see simulator/).
//
// A block is a thread, and its lanes are fibres. Orderings sit on the atomics, because ThreadSanitizer
// does not follow fences.
#pragma once

#ifndef UNISONO_SIMULATOR_WAVE
#define UNISONO_SIMULATOR_WAVE 32
#endif

#define UNISONO_DEVICE inline
#define UNISONO_DEVICE_OUTLINED __attribute__((noinline))
#define UNISONO_DEVICE_LOOP UNISONO_DEVICE
#define UNISONO_SHARED thread_local
#define UNISONO_UNROLL
#define UNISONO_NO_UNROLL

// Inlined so that a race report names the caller.
#define UNISONO_ACCESS inline __attribute__((always_inline))

#define UNISONO_KERNEL(name, Args, most_threads) UNISONO_KERNEL_EXPANDED(name, Args, most_threads)
#define UNISONO_KERNEL_EXPANDED(name, Args, most_threads)                                                 \
  static void name##_body(const Args& args);                                                              \
  extern "C" __attribute__((visibility("default")))                                                       \
  const ::unisono::simulator::Kernel simulated_kernel_##name = {                                          \
      [](const void* args) { name##_body(*static_cast<const Args*>(args)); }, sizeof(Args), most_threads, \
      UNISONO_SIMULATOR_WAVE};                                                                            \
  static void name##_body(const Args& args)

// What a kernel and the simulated driver know of each other.
#pragma GCC visibility push(default)
namespace unisono::simulator {

struct Kernel {
  void (*body)(const void* args);
  u32 argument_bytes;
  u32 most_threads;
  u32 wave;
};

struct Position {
  u32 thread, block, block_size, grid_size;
};

enum class Access : u32 { kLoad, kStore, kRelease, kUpdate };
enum class WaveOperation : u32 { kVote, kLoadLine, kStoreLine };

constexpr u32 kLineLanes = 8;

struct LineShare {
  u64 address;
  bool active;
  u64 half[2];
};

// Constant for the lane that asks.
__attribute__((const)) const Position& position();

// Where the bytes lie on the host. A bad access does not return.
void* resolve(u64 address, u32 bytes, u32 alignment, Access access);

bool vote_in_block(bool vote);
bool vote_in_team(u32 team, u32 threads, bool vote);
// A bit for each lane that votes for it.
u64 vote_in_wave(bool vote);

// Gives the lanes of the wave that come here before they must wait for anything, and later meets them.
u64 converge();
void sync_converged();

// The last lane to arrive gets every lane's share (null where inactive), and moves the lines before
// any other lane resumes. The others get null.
LineShare* const* gather_lines(WaveOperation operation, LineShare* share);

void poll();
[[noreturn]] void trap();
u64 nanoseconds();
void await_previous_kernel();

}  // namespace unisono::simulator
#pragma GCC visibility pop

namespace unisono::arch {

constexpr u32 kWave = UNISONO_SIMULATOR_WAVE;

UNISONO_DEVICE u32 lane_index() { return simulator::position().thread % kWave; }
UNISONO_DEVICE u64 ballot(bool vote) { return simulator::vote_in_wave(vote); }
UNISONO_DEVICE u64 running_lanes() { return simulator::converge(); }
UNISONO_DEVICE void sync_running_lanes() { simulator::sync_converged(); }

}  // namespace unisono::arch

#include "unisono/arch/lanes.h"

namespace unisono::arch {

namespace detail {

using simulator::Access;

template <class To, class From>
UNISONO_ACCESS To cast_bits(From from) {
  return __builtin_bit_cast(To, from);
}

UNISONO_ACCESS u64* words_at(u64 address, u32 count, Access access) {
  return static_cast<u64*>(simulator::resolve(address, count * 8, count * 8, access));
}

struct Halves {
  u64 low, high;
};

template <int kOrder>
UNISONO_ACCESS Vector load_halves(u64 address) {
  u64* words = words_at(address, 2, Access::kLoad);
  return cast_bits<Vector>(Halves{__atomic_load_n(words, kOrder), __atomic_load_n(words + 1, kOrder)});
}

template <int kOrder>
UNISONO_ACCESS void store_halves(u64 address, Vector packet) {
  u64* words = words_at(address, 2, kOrder == __ATOMIC_RELEASE ? Access::kRelease : Access::kStore);
  Halves halves = cast_bits<Halves>(packet);
  __atomic_store_n(words, halves.low, kOrder);
  __atomic_store_n(words + 1, halves.high, kOrder);
}

inline float widen_half(u32 half) {
  u32 sign = (half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return cast_bits<float>(sign | 0x7f800000 | magnitude << 13);
  return cast_bits<float>(sign | magnitude << 13) * 0x1p112f;
}

inline u32 narrow_half(float value) {
  u32 sign = cast_bits<u32>(value) >> 16 & 0x8000, magnitude = cast_bits<u32>(value) & 0x7fffffff;
  if (magnitude > 0x7f800000) return 0x7fff;
  if (magnitude >= cast_bits<u32>(65520.0f)) return sign | 0x7c00;
  if (magnitude < cast_bits<u32>(0x1p-14f)) {
    // The last place of 0.5 is the smallest subnormal, so the adder rounds.
    return sign | (cast_bits<u32>(cast_bits<float>(magnitude) + 0.5f) - cast_bits<u32>(0.5f));
  }
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

inline u32 narrow_bfloat(float value) {
  u32 bits = cast_bits<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace detail

UNISONO_DEVICE u32 thread_index() { return simulator::position().thread; }
UNISONO_DEVICE u32 block_index() { return simulator::position().block; }
UNISONO_DEVICE u32 block_size() { return simulator::position().block_size; }
UNISONO_DEVICE u32 grid_size() { return simulator::position().grid_size; }

UNISONO_DEVICE void sync_block() { simulator::vote_in_block(false); }
UNISONO_DEVICE bool block_any(bool vote) { return simulator::vote_in_block(vote); }
UNISONO_DEVICE void sync_wave() { wave_any(false); }
UNISONO_DEVICE void start_teams() { sync_block(); }
UNISONO_DEVICE bool team_any(u32 team, u32 threads, bool vote) {
  return simulator::vote_in_team(team, threads, vote);
}
template <class Word>
UNISONO_DEVICE Word first_in_wave(Word value) {
  static thread_local Word firsts[1024 / kWave];
  Word& first = firsts[thread_index() / kWave];
  if (thread_index() % kWave == 0) first = value;
  wave_any(false);
  value = first;
  wave_any(false);
  return value;
}
UNISONO_DEVICE float of_partner(float value, u32 distance) {
  static thread_local float values[1024];
  values[thread_index()] = value;
  wave_any(false);
  value = values[thread_index() ^ distance];
  wave_any(false);
  return value;
}

UNISONO_DEVICE void pause() { simulator::poll(); }
UNISONO_DEVICE void sleep() { simulator::poll(); }
UNISONO_DEVICE void trap() { simulator::trap(); }

UNISONO_DEVICE u64 nanoseconds() { return simulator::nanoseconds(); }

// Kernels never overlap here, but one that might have may only update counters before it has waited.
UNISONO_DEVICE void await_previous_kernel() { simulator::await_previous_kernel(); }
UNISONO_DEVICE void admit_next_kernel() {}

template <class T>
UNISONO_ACCESS T load(u64 address) {
  return *static_cast<const T*>(simulator::resolve(address, sizeof(T), alignof(T), detail::Access::kLoad));
}

template <class T>
UNISONO_ACCESS void store(u64 address, T value) {
  *static_cast<T*>(simulator::resolve(address, sizeof(T), alignof(T), detail::Access::kStore)) = value;
}

// The other bytes may be another rank's to write, or lie past the end of the memory.
UNISONO_ACCESS u32 load_word_within(u64 address, u64 first, u32 bytes) {
  if (address >= first && address + 4 <= first + bytes) return load<u32>(address);
  u32 word = 0;
  for (u32 i = 0; i < 4; i++)
    word |= u32(address + i - first < bytes ? load<u8>(address + i) : 0xa5) << 8 * i;
  return word;
}

UNISONO_DEVICE u64 load_argument(const u64* word) { return *word; }

UNISONO_ACCESS u64 load_relaxed(u64 address) {
  return __atomic_load_n(detail::words_at(address, 1, detail::Access::kLoad), __ATOMIC_RELAXED);
}

UNISONO_ACCESS u64 load_acquire(u64 address) {
  return __atomic_load_n(detail::words_at(address, 1, detail::Access::kLoad), __ATOMIC_ACQUIRE);
}

UNISONO_ACCESS void store_relaxed(u64 address, u64 value) {
  __atomic_store_n(detail::words_at(address, 1, detail::Access::kStore), value, __ATOMIC_RELAXED);
}

UNISONO_ACCESS void store_release(u64 address, u64 value) {
  __atomic_store_n(detail::words_at(address, 1, detail::Access::kRelease), value, __ATOMIC_RELEASE);
}

// C++ has no weaker way to order a store after loads.
UNISONO_ACCESS void store_after_reads(u64 address, u64 value) { store_release(address, value); }

UNISONO_ACCESS u64 fetch_add(u64 address, u64 value) {
  return __atomic_fetch_add(detail::words_at(address, 1, detail::Access::kUpdate), value, __ATOMIC_RELAXED);
}

UNISONO_ACCESS void add(u64 address, u64 value) { fetch_add(address, value); }
UNISONO_ACCESS u64 fetch_min(u64 address, u64 value) {
  u64* word = detail::words_at(address, 1, detail::Access::kUpdate);
  u64 old = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (value < old &&
         !__atomic_compare_exchange_n(word, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

UNISONO_ACCESS Vector load_packet(u64 address) { return detail::load_halves<__ATOMIC_RELAXED>(address); }
UNISONO_DEVICE void acquire(u64 address) { load_acquire(address); }

template <bool>
UNISONO_ACCESS void load_if(bool is_active, u64 address, u32 (&row)[4]) {
  if (!is_active) return;
  const Vector loaded = load<Vector>(address);
  for (u32 i = 0; i < 4; i++) row[i] = loaded.word[i];
}
template <bool>
UNISONO_ACCESS void store_if(bool is_active, u64 address, Vector data) {
  if (is_active) store<Vector>(address, data);
}

// A locked update orders as a fence does, and ThreadSanitizer accepts it.
UNISONO_ACCESS void fence() {
  u32 word = 0;
  __atomic_fetch_add(&word, 1, __ATOMIC_SEQ_CST);
}

UNISONO_ACCESS void store_packet(u64 address, Vector packet) {
  detail::store_halves<__ATOMIC_RELAXED>(address, packet);
}

UNISONO_ACCESS void store_packet_after_reads(u64 address, Vector packet) {
  detail::store_halves<__ATOMIC_RELEASE>(address, packet);
}

UNISONO_DEVICE void load_packet_if(bool is_active, u64 address, u32 (&packet)[4]) {
  if (!is_active) return;
  const Vector loaded = load_packet(address);
  for (u32 i = 0; i < 4; i++) packet[i] = loaded.word[i];
}
UNISONO_DEVICE void store_packet_if(bool is_active, u64 address, Vector packet) {
  if (is_active) store_packet(address, packet);
}

// A line's last 8 bytes hold its flag, so they are stored last and loaded first.
UNISONO_DEVICE void load_line(bool active, u64 address, u32 (&into)[4]) {
  simulator::LineShare share = {address, active, {}};
  simulator::LineShare* const* wave = gather_lines(simulator::WaveOperation::kLoadLine, &share);
  for (u32 first = 0; wave && first < kWave; first += simulator::kLineLanes) {
    simulator::LineShare* const* line = wave + first;
    if (!line[0]) continue;
    u64* words = detail::words_at(line[0]->address, 16, detail::Access::kLoad);
    line[7]->half[1] = __atomic_load_n(words + 15, __ATOMIC_ACQUIRE);
    for (u32 i = 0; i < 15; i++) line[i / 2]->half[i % 2] = __atomic_load_n(words + i, __ATOMIC_RELAXED);
  }
  for (u32 i = 0; active && i < 4; i++) into[i] = u32(share.half[i / 2] >> i % 2 * 32);
}

UNISONO_DEVICE void store_line(bool active, u64 address, Vector data) {
  detail::Halves halves = detail::cast_bits<detail::Halves>(data);
  simulator::LineShare share = {address, active, {halves.low, halves.high}};
  simulator::LineShare* const* wave = gather_lines(simulator::WaveOperation::kStoreLine, &share);
  for (u32 first = 0; wave && first < kWave; first += simulator::kLineLanes) {
    simulator::LineShare* const* line = wave + first;
    if (!line[0]) continue;
    u64* words = detail::words_at(line[0]->address, 16, detail::Access::kStore);
    for (u32 i = 0; i < 15; i++) __atomic_store_n(words + i, line[i / 2]->half[i % 2], __ATOMIC_RELAXED);
    __atomic_store_n(words + 15, line[7]->half[1], __ATOMIC_RELEASE);
  }
}

UNISONO_DEVICE u32 funnel_shift(u32 low, u32 high, u32 shift) {
  return (u64(high) << 32 | low) >> (shift & 31);
}

// Correctly rounded.
UNISONO_DEVICE float square_root(float value) { return __builtin_sqrtf(value); }

// `a * b + c`, rounded once.
UNISONO_DEVICE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
UNISONO_DEVICE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

UNISONO_DEVICE float float_from_bits(u32 bits) { return detail::cast_bits<float>(bits); }
UNISONO_DEVICE u32 bits_of(float value) { return detail::cast_bits<u32>(value); }
UNISONO_DEVICE double double_from_bits(u64 bits) { return detail::cast_bits<double>(bits); }
UNISONO_DEVICE u64 bits_of(double value) { return detail::cast_bits<u64>(value); }

UNISONO_DEVICE FloatPair widen_f16(u32 pair) {
  return {detail::widen_half(pair), detail::widen_half(pair >> 16)};
}

UNISONO_DEVICE u32 narrow_f16(FloatPair wide) {
  return detail::narrow_half(wide.low) | detail::narrow_half(wide.high) << 16;
}

UNISONO_DEVICE u32 narrow_bf16(FloatPair wide) {
  return detail::narrow_bfloat(wide.low) | detail::narrow_bfloat(wide.high) << 16;
}

}  // namespace unisono::arch
