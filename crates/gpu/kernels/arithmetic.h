// Every operator on every type, one vector of accumulators at a time.
//
// A vector of elements narrower than their accumulators widens into several vectors, its *planes*.
#pragma once

#include "elements.h"
#include "layout.h"

namespace unisono {

template <class Codec>
struct Tag {
  using Type = Codec;
};

template <class Codec>
UNISONO_DEVICE typename Codec::Unit unit_at(Vector vector, u32 index) {
  if constexpr (sizeof(typename Codec::Unit) == 4)
    return vector.word[index];
  else
    return vector.word[2 * index] | u64(vector.word[2 * index + 1]) << 32;
}

// Applies `function` to each pair of elements of the codec's type.
template <class Codec, class Function>
UNISONO_DEVICE Vector each_element(Vector left, Vector right, Function function) {
  constexpr u32 kWords = sizeof(typename Codec::Unit) / 4;
  Vector result;
  UNISONO_UNROLL
  for (u32 index = 0; index < 4 / kWords; index++) {
    typename Codec::Accumulator a[Codec::kCount], b[Codec::kCount];
    Codec::unpack(unit_at<Codec>(left, index), a);
    Codec::unpack(unit_at<Codec>(right, index), b);
    UNISONO_UNROLL
    for (u32 i = 0; i < Codec::kCount; i++) a[i] = function(a[i], b[i]);
    u64 unit = Codec::pack(a);
    UNISONO_UNROLL
    for (u32 word = 0; word < kWords; word++) result.word[kWords * index + word] = u32(unit >> 32 * word);
  }
  return result;
}

// Calls `function` with the tag of the codec in which the type accumulates.
template <class Function>
UNISONO_DEVICE Vector with_accumulator(u32 dtype, Function function) {
  if (dtype == kI8 || dtype == kU8) return function(Tag<Integer8>{});
  if (dtype == kI16 || dtype == kU16) return function(Tag<Integer16>{});
  if (dtype == kI32 || dtype == kU32) return function(Tag<Integer32>{});
  if (dtype == kI64 || dtype == kU64) return function(Tag<Integer64>{});
  return dtype == kF64 ? function(Tag<Float64>{}) : function(Tag<Float32>{});
}

template <class Codec>
UNISONO_DEVICE typename Codec::Accumulator sign_bit(u32 dtype) {
  bool is_signed = dtype == kI8 || dtype == kI16 || dtype == kI32 || dtype == kI64;
  return typename Codec::Accumulator(is_signed) << (8 * Codec::kElementBytes - 1);
}

// Min and max ignore NaN, and put -0 below +0.
template <class Codec, class T>
UNISONO_DEVICE T extreme(T a, T b, bool greatest, u32 dtype) {
  if constexpr (Codec::kIsFloat) {
    bool a_is_less = a == b ? arch::bits_of(a) > arch::bits_of(b) : a < b;
    return a != a ? b : b != b ? a : a_is_less == greatest ? b : a;
  } else {
    return ((a ^ sign_bit<Codec>(dtype)) < (b ^ sign_bit<Codec>(dtype))) == greatest ? b : a;
  }
}

UNISONO_DEVICE_OUTLINED Vector combine(Vector left, Vector right, u32 dtype, u32 op) {
  if (op == kAnd || op == kOr || op == kXor) {
    return each_element<Integer32>(left, right, [=](u32 a, u32 b) {
      return op == kAnd ? a & b : op == kOr ? a | b : a ^ b;
    });
  }
  return with_accumulator(dtype, [=](auto tag) {
    using Codec = typename decltype(tag)::Type;
    using T = typename Codec::Accumulator;
    if (op == kProduct) return each_element<Codec>(left, right, [](T a, T b) { return a * b; });
    if (op != kMin && op != kMax) return each_element<Codec>(left, right, [](T a, T b) { return a + b; });
    return each_element<Codec>(left, right,
                               [=](T a, T b) { return extreme<Codec>(a, b, op == kMax, dtype); });
  });
}

// Toward zero.
template <class T>
UNISONO_DEVICE_OUTLINED T divide_integer(T sum, u32 ranks, T sign) {
  return sum & sign ? 0 - ((0 - sum) & (2 * sign - 1)) / ranks : sum / ranks;
}

UNISONO_DEVICE_OUTLINED Vector divide(Vector sums, u32 dtype, u32 ranks) {
  return with_accumulator(dtype, [=](auto tag) {
    using Codec = typename decltype(tag)::Type;
    using T = typename Codec::Accumulator;
    return each_element<Codec>(sums, sums, [=](T sum, T) {
      if constexpr (Codec::kIsFloat)
        return sum / T(ranks);
      else
        return divide_integer<T>(sum, ranks, sign_bit<Codec>(dtype));
    });
  });
}

UNISONO_DEVICE u32 word_at(Vector vector, u32 index) {
  return index == 0   ? vector.word[0]
         : index == 1 ? vector.word[1]
         : index == 2 ? vector.word[2]
                      : vector.word[3];
}

UNISONO_DEVICE_OUTLINED Vector widen(Vector elements, u32 dtype, u32 plane) {
  float values[4];
  if (dtype == kF8E4M3) {
    Float8E4M3::unpack(word_at(elements, plane), values);
  } else if (dtype == kF8E5M2) {
    Float8E5M2::unpack(word_at(elements, plane), values);
  } else if (dtype == kF16 || dtype == kBF16) {
    UNISONO_UNROLL
    for (u32 half = 0; half < 2; half++) {
      u32 unit = word_at(elements, 2 * plane + half);
      dtype == kF16 ? Float16::unpack(unit, values + 2 * half) : BFloat16::unpack(unit, values + 2 * half);
    }
  } else {
    return elements;
  }
  return {{arch::bits_of(values[0]), arch::bits_of(values[1]), arch::bits_of(values[2]),
           arch::bits_of(values[3])}};
}

// Rounds the next plane, and shifts it into `elements` from the top.
UNISONO_DEVICE_OUTLINED Vector narrow(Vector elements, Vector plane, u32 dtype) {
  float values[4];
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) values[i] = arch::float_from_bits(plane.word[i]);
  const u32(&kept)[4] = elements.word;
  if (dtype == kF8E4M3) return {{kept[1], kept[2], kept[3], Float8E4M3::pack(values)}};
  if (dtype == kF8E5M2) return {{kept[1], kept[2], kept[3], Float8E5M2::pack(values)}};
  if (dtype == kF16) return {{kept[2], kept[3], Float16::pack(values), Float16::pack(values + 2)}};
  if (dtype == kBF16) return {{kept[2], kept[3], BFloat16::pack(values), BFloat16::pack(values + 2)}};
  return plane;
}

}  // namespace unisono
