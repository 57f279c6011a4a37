// The operations of cuda_shmem.h on AMD GPUs.
#pragma once

#include "unisono/arch/updates.h"

#define UNISONO_CONSTANT __attribute__((constant))

#if defined(UNISONO_SHMEM_OUTLINE)
#define UNISONO_RARE inline UNISONO_DEVICE_OUTLINED
#else
#define UNISONO_RARE UNISONO_DEVICE
#endif

namespace unisono::arch {
namespace detail {

// Calls `visit` with a zero of the unsigned type that has this many bytes.
template <class Visit>
UNISONO_DEVICE auto with_width(u32 bytes, Visit visit) {
  return bytes == 1 ? visit(u8()) : bytes == 2 ? visit(u16()) : bytes == 4 ? visit(u32()) : visit(u64());
}

// The program's data has types of its own.
template <class T>
struct __attribute__((may_alias)) Any {
  T value;
};

template <int kOrder>
UNISONO_DEVICE u64 load_word(u64 address, u32 bytes) {
  return with_width(
      bytes, [=](auto word) -> u64 { return __atomic_load_n(global<decltype(word)>(address), kOrder); });
}

}  // namespace detail

constexpr bool kHeapsAreEvenlySpaced = false;

UNISONO_DEVICE u32 flat_thread() { return detail::flat_thread(); }
UNISONO_DEVICE u32 block_threads() { return detail::block_threads(); }

UNISONO_DEVICE u64 flat_block() {
  const u64 height = __builtin_amdgcn_grid_size_y() / __builtin_amdgcn_workgroup_size_y();
  return block_index() +
         grid_size() * (__builtin_amdgcn_workgroup_id_y() + height * __builtin_amdgcn_workgroup_id_z());
}

UNISONO_DEVICE u64 grid_blocks() {
  return u64(grid_size()) * (__builtin_amdgcn_grid_size_y() / __builtin_amdgcn_workgroup_size_y()) *
         (__builtin_amdgcn_grid_size_z() / __builtin_amdgcn_workgroup_size_z());
}

// The lanes are in step already, and those that a partial wave lacks never run.
UNISONO_DEVICE void sync_lanes(u32) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

UNISONO_DEVICE bool any_lane(u32, bool vote) { return wave_any(vote); }

UNISONO_DEVICE u64 first_lane(u32, u64 value) {
  return first_in_wave(u32(value)) | u64(first_in_wave(u32(value >> 32))) << 32;
}

template <class Work>
UNISONO_DEVICE void in_turn(Work work) {
  take_turns(work);
}

UNISONO_DEVICE void stop(const char* message) {
  printf("unisono: %s\n", message);
  __builtin_trap();
}

UNISONO_DEVICE u64 load_any(u64 address, u32 bytes) {
  return detail::with_width(bytes, [=](auto word) -> u64 {
    return reinterpret_cast<detail::Any<decltype(word)>*>(address)->value;
  });
}

UNISONO_DEVICE void store_any(u64 address, u32 bytes, u64 value) {
  detail::with_width(
      bytes, [=](auto word) { reinterpret_cast<detail::Any<decltype(word)>*>(address)->value = value; });
}

UNISONO_DEVICE Vector load_any(u64 address) {
  return __builtin_bit_cast(Vector, reinterpret_cast<detail::Any<detail::Words>*>(address)->value);
}

UNISONO_DEVICE void store_any(u64 address, Vector data) {
  reinterpret_cast<detail::Any<detail::Words>*>(address)->value = __builtin_bit_cast(detail::Words, data);
}

UNISONO_DEVICE u64 load_word(u64 address, u32 bytes) {
  return detail::load_word<__ATOMIC_RELAXED>(address, bytes);
}

UNISONO_DEVICE u64 acquire_word(u64 address, u32 bytes) {
  return detail::load_word<__ATOMIC_ACQUIRE>(address, bytes);
}

UNISONO_DEVICE void store_word(u64 address, u32 bytes, u64 value) {
  detail::with_width(bytes, [=](auto word) {
    __atomic_store_n(detail::global<decltype(word)>(address), value, __ATOMIC_RELAXED);
  });
}

UNISONO_DEVICE void add_release(u64 address, u64 value) {
  detail::release();
  __atomic_fetch_add(detail::global<u64>(address), value, __ATOMIC_RELAXED);
}

template <class Word>
UNISONO_DEVICE Word update_word(shmem::Atomic op, u64 address, Word value, Word expected) {
  return detail::update<__ATOMIC_RELAXED>(op, detail::global<Word>(address), value, expected);
}

UNISONO_DEVICE void order() { fence(); }
UNISONO_DEVICE void complete() { fence(); }

#if !defined(__HIPCC_RTC__)
template <class T>
int write_constant(const T& variable, const T& value) {
  const hipError_t status = hipMemcpyToSymbol(variable, &value, sizeof(T));
  return status != hipSuccess ? status : hipStreamSynchronize(nullptr);
}
#endif

}  // namespace unisono::arch
