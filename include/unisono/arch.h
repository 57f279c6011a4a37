// The few operations that differ between device architectures, and the types that they share.
#pragma once

namespace unisono {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

// What one lane moves in one access.
struct alignas(16) Vector {
  u32 word[4];
};

struct FloatPair {
  float low, high;
};

}  // namespace unisono

// Moves rare code out of the way of the usual.
#define UNISONO_UNLIKELY(condition) __builtin_expect(bool(condition), false)

// Whether 8-bit floats have the FNUZ encodings, in place of OCP's.
#if defined(__gfx942__)
#define UNISONO_FNUZ_FP8 1
#else
#define UNISONO_FNUZ_FP8 0
#endif

#if defined(UNISONO_SIMULATOR)
#include "unisono/arch/simulator.h"
#elif defined(__HIP__)
#include "unisono/arch/hip.h"
#elif defined(__CUDACC__)
#include "unisono/arch/cuda.h"
#endif
