// Sums of up to eight sources in registers, in the canonical order.
//
// Missing sources are filled with the identity, which changes no bit, so the tree is always full.
#pragma once

#include "elements.h"
#include "layout.h"

namespace unisono {

template <u32 kWidth, class T>
UNISONO_DEVICE T add_pairwise(T (&terms)[kWidth]) {
  UNISONO_UNROLL
  for (u32 distance = 1; distance < kWidth; distance *= 2) {
    UNISONO_UNROLL
    for (u32 i = 0; i < kWidth; i += 2 * distance) terms[i] = terms[i] + terms[i + distance];
  }
  return terms[0];
}

// Integers packed in a word, added with no carry from one into the next.
template <u32 kTopBits>
struct PackedIntegers {
  u32 bits;
  UNISONO_DEVICE PackedIntegers operator+(PackedIntegers other) const {
    return {((bits & ~kTopBits) + (other.bits & ~kTopBits)) ^ ((bits ^ other.bits) & kTopBits)};
  }
};

// Sums the unit at word `at` of `kWidth` rows into the first of them.
template <class Codec, u32 kWidth, u32 kWords>
UNISONO_DEVICE void sum_unit(u32 (*rows)[kWords], u32 at, float scale) {
  using Unit = typename Codec::Unit;
  using Accumulator = typename Codec::Accumulator;
  Accumulator values[kWidth][Codec::kCount], sums[Codec::kCount];
  UNISONO_UNROLL
  for (u32 row = 0; row < kWidth; row++) {
    Unit unit = rows[row][at];
    if constexpr (sizeof(Unit) == 8) unit |= u64(rows[row][at + 1]) << 32;
    Codec::unpack(unit, values[row]);
  }
  UNISONO_UNROLL
  for (u32 element = 0; element < Codec::kCount; element++) {
    Accumulator terms[kWidth];
    UNISONO_UNROLL
    for (u32 row = 0; row < kWidth; row++) terms[row] = values[row][element];
    sums[element] = add_pairwise(terms);
    if constexpr (Codec::kIsFloat) sums[element] *= scale;
  }
  Unit unit = Codec::pack(sums);
  rows[0][at] = u32(unit);
  if constexpr (sizeof(Unit) == 8) rows[0][at + 1] = u32(unit >> 32);
}

template <class Codec, u32 kWidth, u32 kWords>
UNISONO_DEVICE void sum_as(u32 (&rows)[kWidth][kWords], float scale) {
  UNISONO_UNROLL
  for (u32 at = 0; at < kWords; at += sizeof(typename Codec::Unit) / 4)
    sum_unit<Codec, kWidth>(rows, at, scale);
}

template <u32 kTopBits>
struct Packed : Codec<u32, PackedIntegers<kTopBits>, 1, false> {
  static UNISONO_DEVICE void unpack(u32 unit, PackedIntegers<kTopBits>* values) { values[0] = {unit}; }
  static UNISONO_DEVICE u32 pack(const PackedIntegers<kTopBits>* values) { return values[0].bits; }
};

// Sums the rows into the first. Floats are then scaled, which is an exact
// division where the scale is a power of two.
template <u32 kWidth, u32 kWords>
UNISONO_DEVICE void sum_rows(u32 (&rows)[kWidth][kWords], u32 dtype, float scale) {
  if (dtype == kF32) return sum_as<Float32, kWidth>(rows, scale);
  switch (dtype) {
    case kBF16:
      return sum_as<BFloat16, kWidth>(rows, scale);
    case kF16:
      return sum_as<Float16, kWidth>(rows, scale);
    case kF64:
      return sum_as<Float64, kWidth>(rows, scale);
    case kF8E4M3:
      return sum_as<Float8E4M3, kWidth>(rows, scale);
    case kF8E5M2:
      return sum_as<Float8E5M2, kWidth>(rows, scale);
    case kI8:
    case kU8:
      return sum_as<Packed<0x80808080u>, kWidth>(rows, scale);
    case kI16:
    case kU16:
      return sum_as<Packed<0x80008000u>, kWidth>(rows, scale);
    case kI32:
    case kU32:
      return sum_as<Integer32, kWidth>(rows, scale);
    default:
      return sum_as<Integer64, kWidth>(rows, scale);
  }
}

}  // namespace unisono
