// Element types: how each unpacks into accumulators and is rounded back.
//
// A codec handles one unit: the 4 bytes (8 for the widest types) that hold `kCount` elements.
#pragma once

#include "unisono/arch.h"

namespace unisono {

#ifdef UNISONO_NATIVE_FP8
using arch::narrow_e4m3;
using arch::narrow_e5m2;
using arch::widen_e4m3;
#else
UNISONO_DEVICE FloatPair widen_e4m3(u16 pair) {
  // Shifted into float16's fields, a value is 2^8 too small.
  u32 spread = (pair & 0xffu) | (pair & 0xff00u) << 8;
  FloatPair wide = arch::widen_f16((spread & 0x00800080u) << 8 | (spread & 0x007f007fu) << 7);
  float nan = arch::float_from_bits(0x7fffffffu);
  return {(pair & 0x7f) == 0x7f ? nan : wide.low * 256, (pair & 0x7f00) == 0x7f00 ? nan : wide.high * 256};
}

template <u32 kMantissa, u32 kBias, u32 kLargest>
UNISONO_DEVICE_OUTLINED u32 narrow_fp8(float value) {
  constexpr u32 kDropped = 23 - kMantissa;
  u32 magnitude = arch::bits_of(value) & 0x7fffffffu;
  if (magnitude > 0x7f800000u) return UNISONO_FNUZ_FP8 ? 0x80 : 0x7f;
  u32 code;
  if (magnitude < (128 - kBias) << 23) {
    // Adding a number whose last place is the smallest subnormal makes the adder round.
    constexpr u32 kAnchor = (128 - kBias + kDropped) << 23;
    code = arch::bits_of(arch::float_from_bits(magnitude) + arch::float_from_bits(kAnchor)) - kAnchor;
  } else {
    u32 rounded = magnitude + (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
    code = (rounded >> kDropped) - ((127 - kBias) << kMantissa);
  }
  if (UNISONO_FNUZ_FP8 && code == 0) return 0;
  return (arch::bits_of(value) >> 24 & 0x80) | (code < kLargest ? code : kLargest);
}

UNISONO_DEVICE u16 narrow_e4m3(FloatPair wide) {
  return narrow_fp8<3, 7, 0x7e>(wide.low) | narrow_fp8<3, 7, 0x7e>(wide.high) << 8;
}

UNISONO_DEVICE u16 narrow_e5m2(FloatPair wide) {
  return narrow_fp8<2, 15, 0x7b>(wide.low) | narrow_fp8<2, 15, 0x7b>(wide.high) << 8;
}
#endif

template <class UnitType, class AccumulatorType, u32 kElements, bool kFloat = true>
struct Codec {
  using Unit = UnitType;
  using Accumulator = AccumulatorType;
  static constexpr bool kIsFloat = kFloat;
  static constexpr u32 kCount = kElements;
  static constexpr u32 kElementBytes = sizeof(Unit) / kElements;
};

UNISONO_DEVICE void spread(FloatPair pair, float* values) {
  values[0] = pair.low;
  values[1] = pair.high;
}

struct Float16 : Codec<u32, float, 2> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) { spread(arch::widen_f16(unit), values); }
  static UNISONO_DEVICE u32 pack(const float* values) { return arch::narrow_f16({values[0], values[1]}); }
};

struct BFloat16 : Codec<u32, float, 2> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) {
    spread({arch::float_from_bits(unit << 16), arch::float_from_bits(unit & 0xffff0000u)}, values);
  }
  static UNISONO_DEVICE u32 pack(const float* values) { return arch::narrow_bf16({values[0], values[1]}); }
};

#if UNISONO_FNUZ_FP8
// Every code is finite, but for the one that would be -0, which is NaN.
template <u32 kMantissa, u32 kBias>
struct Fnuz : Codec<u32, float, 4> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) {
    UNISONO_UNROLL
    for (u32 i = 0; i < 4; i++) {
      // Shifted into float32's fields, a value is too small by the difference of the biases.
      const u32 code = unit >> 8 * i & 0xff, shifted = (code & 0x80) << 24 | (code & 0x7f)
                                                                                 << (23 - kMantissa);
      values[i] = arch::float_from_bits(code == 0x80 ? 0x7fffffffu : shifted) *
                  arch::float_from_bits((254 - kBias) << 23);
    }
  }
  static UNISONO_DEVICE u32 pack(const float* values) {
    u32 unit = 0;
    UNISONO_UNROLL
    for (u32 i = 0; i < 4; i++) unit |= narrow_fp8<kMantissa, kBias, 0x7f>(values[i]) << 8 * i;
    return unit;
  }
};

using Float8E4M3 = Fnuz<3, 8>;
using Float8E5M2 = Fnuz<2, 16>;
#else
struct Float8E4M3 : Codec<u32, float, 4> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) {
    spread(widen_e4m3(u16(unit)), values);
    spread(widen_e4m3(u16(unit >> 16)), values + 2);
  }
  static UNISONO_DEVICE u32 pack(const float* values) {
    return narrow_e4m3({values[0], values[1]}) | u32(narrow_e4m3({values[2], values[3]})) << 16;
  }
};

// An e5m2 value is the upper byte of a float16.
struct Float8E5M2 : Codec<u32, float, 4> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) {
    FloatPair even = arch::widen_f16(unit << 8 & 0xff00ff00u);
    FloatPair odd = arch::widen_f16(unit & 0xff00ff00u);
    spread({even.low, odd.low}, values);
    spread({even.high, odd.high}, values + 2);
  }
  static UNISONO_DEVICE u32 pack(const float* values) {
    return narrow_e5m2({values[0], values[1]}) | u32(narrow_e5m2({values[2], values[3]})) << 16;
  }
};
#endif

struct Float32 : Codec<u32, float, 1> {
  static UNISONO_DEVICE void unpack(u32 unit, float* values) { values[0] = arch::float_from_bits(unit); }
  static UNISONO_DEVICE u32 pack(const float* values) { return arch::bits_of(values[0]); }
};

struct Float64 : Codec<u64, double, 1> {
  static UNISONO_DEVICE void unpack(u64 unit, double* values) { values[0] = arch::double_from_bits(unit); }
  static UNISONO_DEVICE u64 pack(const double* values) { return arch::bits_of(values[0]); }
};

// Integers of either sign, zero-extended. Packing drops the upper bits, which is how they wrap.
template <class Unit, u32 kBits>
struct Integer : Codec<Unit, Unit, sizeof(Unit) * 8 / kBits, false> {
  static constexpr Unit kMask = ~Unit(0) >> (sizeof(Unit) * 8 - kBits);

  static UNISONO_DEVICE void unpack(Unit unit, Unit* values) {
    UNISONO_UNROLL
    for (u32 i = 0; i < Integer::kCount; i++) values[i] = unit >> i * kBits & kMask;
  }
  static UNISONO_DEVICE Unit pack(const Unit* values) {
    Unit unit = 0;
    UNISONO_UNROLL
    for (u32 i = 0; i < Integer::kCount; i++) unit |= (values[i] & kMask) << i * kBits;
    return unit;
  }
};

using Integer8 = Integer<u32, 8>;
using Integer16 = Integer<u32, 16>;
using Integer32 = Integer<u32, 32>;
using Integer64 = Integer<u64, 64>;

}  // namespace unisono
