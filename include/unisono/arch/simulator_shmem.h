// The operations of cuda_shmem.h on the CPU. Launches have one dimension here.
#pragma once

#include "unisono/arch/updates.h"

#define UNISONO_CONSTANT __attribute__((visibility("default")))
#define UNISONO_RARE inline __attribute__((noinline))

#pragma GCC visibility push(default)
namespace unisono::simulator {

// Like `resolve`, but an address that is not the device's is taken for shared or local memory.
void* resolve_any(u64 address, u32 bytes, Access access);
[[noreturn]] void stop(const char* message);

}  // namespace unisono::simulator
#pragma GCC visibility pop

namespace unisono::arch {
namespace detail {

// ThreadSanitizer does not follow fences. So a block's relaxed stores release once it has made one, and a
// kernel that makes none is still caught. Shared memory starts as junk, which is not the mark.
constexpr u32 kFenced = 0xfe9ced;
inline thread_local u32 fence_mark;

template <class Visit>
UNISONO_ACCESS u64 with_width(void* place, u32 bytes, Visit visit) {
  if (bytes == 1) return visit(static_cast<u8*>(place));
  if (bytes == 2) return visit(static_cast<u16*>(place));
  return bytes == 4 ? visit(static_cast<u32*>(place)) : visit(static_cast<u64*>(place));
}

}  // namespace detail

#if defined(UNISONO_SIMULATOR_HIP)
constexpr bool kHeapsAreEvenlySpaced = false;
#else
constexpr bool kHeapsAreEvenlySpaced = true;
#endif

UNISONO_DEVICE u32 flat_thread() { return thread_index(); }
UNISONO_DEVICE u32 block_threads() { return block_size(); }
UNISONO_DEVICE u64 flat_block() { return block_index(); }
UNISONO_DEVICE u64 grid_blocks() { return grid_size(); }

UNISONO_DEVICE bool any_lane(u32 lanes, bool vote) {
  const u32 beyond = block_size() - thread_index() / kWave * kWave;
  if (lanes != (beyond < kWave ? beyond : kWave)) simulator::stop("a wave's mask does not match its lanes");
  return wave_any(vote);
}

UNISONO_DEVICE void sync_lanes(u32 lanes) { any_lane(lanes, false); }

UNISONO_DEVICE u64 first_lane(u32 lanes, u64 value) {
  sync_lanes(lanes);
  return first_in_wave(value);
}

template <class Work>
UNISONO_DEVICE void in_turn(Work work) {
#if defined(UNISONO_SIMULATOR_HIP)
  take_turns(work);
#else
  work();
#endif
}

UNISONO_DEVICE void stop(const char* message) { simulator::stop(message); }

UNISONO_ACCESS u64 load_any(u64 address, u32 bytes) {
  void* place = simulator::resolve_any(address, bytes, detail::Access::kLoad);
  return detail::with_width(place, bytes, [](auto* word) -> u64 { return *word; });
}

UNISONO_ACCESS void store_any(u64 address, u32 bytes, u64 value) {
  void* place = simulator::resolve_any(address, bytes, detail::Access::kStore);
  detail::with_width(place, bytes, [=](auto* word) -> u64 { return *word = value; });
}

UNISONO_ACCESS Vector load_any(u64 address) {
  return *static_cast<Vector*>(simulator::resolve_any(address, sizeof(Vector), detail::Access::kLoad));
}

UNISONO_ACCESS void store_any(u64 address, Vector data) {
  *static_cast<Vector*>(simulator::resolve_any(address, sizeof(Vector), detail::Access::kStore)) = data;
}

UNISONO_ACCESS u64 load_word(u64 address, u32 bytes) {
  void* place = simulator::resolve(address, bytes, bytes, detail::Access::kLoad);
  return detail::with_width(place, bytes,
                            [](auto* word) -> u64 { return __atomic_load_n(word, __ATOMIC_RELAXED); });
}

UNISONO_ACCESS u64 acquire_word(u64 address, u32 bytes) {
  void* place = simulator::resolve(address, bytes, bytes, detail::Access::kLoad);
  return detail::with_width(place, bytes,
                            [](auto* word) -> u64 { return __atomic_load_n(word, __ATOMIC_ACQUIRE); });
}

UNISONO_ACCESS void store_word(u64 address, u32 bytes, u64 value) {
  detail::with_width(
      simulator::resolve(address, bytes, bytes, detail::Access::kStore), bytes, [=](auto* word) -> u64 {
        detail::fence_mark == detail::kFenced ? __atomic_store_n(word, value, __ATOMIC_RELEASE)
                                              : __atomic_store_n(word, value, __ATOMIC_RELAXED);
        return 0;
      });
}

// Unlike `fetch_add`, these may update a peer's memory, as they can over NVLink.
UNISONO_ACCESS void add_release(u64 address, u64 value) {
  __atomic_fetch_add(detail::words_at(address, 1, detail::Access::kStore), value, __ATOMIC_RELEASE);
}

// It acquires, since what a program does with the old value cannot come before it.
template <class Word>
UNISONO_ACCESS Word update_word(shmem::Atomic op, u64 address, Word value, Word expected) {
  auto* word =
      static_cast<Word*>(simulator::resolve(address, sizeof(Word), sizeof(Word), detail::Access::kStore));
  return detail::fence_mark == detail::kFenced ? detail::update<__ATOMIC_ACQ_REL>(op, word, value, expected)
                                               : detail::update<__ATOMIC_ACQUIRE>(op, word, value, expected);
}

UNISONO_ACCESS void order() { detail::fence_mark = detail::kFenced; }

UNISONO_ACCESS void complete() {
  order();
  fence();
}

}  // namespace unisono::arch
