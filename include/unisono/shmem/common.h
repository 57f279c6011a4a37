// What calls on the host and in kernels have in common: scopes, teams, and elements as the low bits of a
// word.
#pragma once

#include "unisono/arch/shmem.h"

#if defined(__CUDACC__) || defined(__HIP__)
#define UNISONO_ANYWHERE __host__ __device__ __forceinline__
#else
#define UNISONO_ANYWHERE inline
#endif

namespace unisono::shmem {

// Who makes a call together. All of them must make it, with the same arguments.
enum class Scope { kThread, kWave, kBlock };

// A team's number, which is the same on all its members.
using Team = i32;
constexpr Team kInvalidTeam = -1, kWorld = kWorldSlot, kShared = kSharedSlot, kNode = kNodeSlot;

// Specialise it for a 16-bit float type of your own, as Type::kF16 or Type::kBF16.
template <class T>
struct Element {
  static constexpr u32 kWidth = sizeof(T) == 1 ? 0 : sizeof(T) == 2 ? 1 : sizeof(T) == 4 ? 2 : 3;
  static constexpr bool kIsFloat = T(0.5) != T(0), kIsSigned = T(-1) < T(1);
  static constexpr Type kType =
      kIsFloat ? (sizeof(T) == 4 ? Type::kF32 : Type::kF64) : Type(2 * kWidth + !kIsSigned);
};

UNISONO_ANYWHERE constexpr bool is_float(Type type) { return type >= Type::kF16; }
UNISONO_ANYWHERE constexpr bool is_signed(Type type) { return u32(type) % 2 == 0; }

UNISONO_ANYWHERE constexpr u32 bytes_of(Type type) {
  return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : is_float(type) ? 2 : 1 << u32(type) / 2;
}

template <class To, class From>
UNISONO_ANYWHERE To copy_bits(const From& from) {
  To to = To();
#if defined(__CUDACC_RTC__)
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
#endif
  return to;
}

UNISONO_ANYWHERE u64 address_of(const volatile void* pointer) { return reinterpret_cast<u64>(pointer); }

template <class T>
UNISONO_ANYWHERE bool holds(T seen, Compare compare, T expected) {
  switch (compare) {
    case Compare::kEqual:
      return seen == expected;
    case Compare::kNotEqual:
      return seen != expected;
    case Compare::kGreater:
      return seen > expected;
    case Compare::kAtLeast:
      return seen >= expected;
    case Compare::kLess:
      return seen < expected;
    default:
      return seen <= expected;
  }
}

// Keeps an argument from taking part in deduction, so that `set(&a_long, 1, pe)` compiles.
template <class T>
struct Exactly {
  using Is = T;
};

template <class T>
using Value = typename Exactly<T>::Is;

namespace detail {

UNISONO_ANYWHERE i32 world_number(const Members& members, i32 member) {
  return members.start + member * members.stride;
}

// The number that member `pe` of one team has in another, or -1.
UNISONO_ANYWHERE i32 translate(const Members& from, i32 pe, const Members& to) {
  if (u32(pe) >= u32(from.size) || to.size == 0) return -1;
  const i32 distance = world_number(from, pe) - to.start, member = distance / to.stride;
  return distance % to.stride == 0 && u32(member) < u32(to.size) ? member : -1;
}

}  // namespace detail
}  // namespace unisono::shmem
