// Reduces rows of elements in registers, in the canonical order. Every reduction on a GPU ends here.
//
// Rows are paired from opposite halves, so that the results gather in the first rows. Neighbouring sources
// must therefore lie in the order that `source_of_row` gives. Missing ones are filled with the operator's
// identity, which changes no bit, so the tree is always full.
#pragma once

#include "unisono/data/elements.h"

namespace unisono {

// The number of the row, with its bits reversed.
template <u32 kRows>
UNISONO_DEVICE constexpr u32 source_of_row(u32 row) {
  return ((row & 1) << 2 | (row & 2) | row >> 2) / (8 / kRows);
}

struct Add {
  template <class T>
  static UNISONO_DEVICE T apply(T a, T b) {
    return a + b;
  }
};

struct Multiply {
  template <class T>
  static UNISONO_DEVICE T apply(T a, T b) {
    return a * b;
  }
};

// It ignores NaN, and puts -0 below +0. Integers count as unsigned.
struct Least {
  template <class T>
  static UNISONO_DEVICE T of_floats(T a, T b) {
    const bool a_is_less = a == b ? arch::bits_of(a) > arch::bits_of(b) : a < b;
    return a_is_less || b != b ? a : b;
  }
#ifdef UNISONO_NATIVE_LEAST
  static UNISONO_DEVICE float apply(float a, float b) { return arch::least(a, b); }
#else
  static UNISONO_DEVICE float apply(float a, float b) { return of_floats(a, b); }
#endif
  static UNISONO_DEVICE double apply(double a, double b) { return of_floats(a, b); }
  static UNISONO_DEVICE u32 apply(u32 a, u32 b) { return a < b ? a : b; }
  static UNISONO_DEVICE u64 apply(u64 a, u64 b) { return a < b ? a : b; }
};

struct And {
  template <class T>
  static UNISONO_DEVICE T apply(T a, T b) {
    return a & b;
  }
};

struct Xor {
  template <class T>
  static UNISONO_DEVICE T apply(T a, T b) {
    return a ^ b;
  }
};

// Hooks see the accumulators after they have been loaded, and before they are rounded. These do nothing.
struct NoHooks {
  template <class Codec, u32 kRows, u32 kGroup>
  UNISONO_DEVICE void before(typename Codec::Accumulator (&)[kRows][kGroup]) const {}
  template <class Codec, u32 kResults, u32 kRows, u32 kGroup>
  UNISONO_DEVICE void after(typename Codec::Accumulator (&)[kRows][kGroup]) const {}
};

template <class Operator, u32 kHalf, u32 kResults, class T, u32 kRows, u32 kGroup>
UNISONO_DEVICE void fold_halves(T (&terms)[kRows][kGroup], u32 results) {
  if (kHalf < kResults && kHalf < results) return;
  UNISONO_UNROLL
  for (u32 i = 0; i < kHalf * kGroup; i++) {
    T& left = terms[i / kGroup][i % kGroup];
    left = Operator::apply(left, terms[i / kGroup + kHalf][i % kGroup]);
  }
  if constexpr (kHalf > 1) fold_halves<Operator, kHalf / 2, kResults>(terms, results);
}

// Reduces the first `kUnits` of each row.
template <class Codec, class Operator, u32 kResults, u32 kUnits, u32 kRows, u32 kWords, class Hooks>
UNISONO_DEVICE void fold_units(u32 (&rows)[kRows][kWords], u32 results, const Hooks& hooks) {
  using Unit = typename Codec::Unit;
  constexpr u32 kUnitWords = sizeof(Unit) / 4;
  typename Codec::Accumulator terms[kRows][kUnits * Codec::kCount];
  UNISONO_UNROLL
  for (u32 i = 0; i < kRows * kUnits; i++) {
    const u32* words = rows[i / kUnits] + i % kUnits * kUnitWords;
    Unit unit = words[0];
    if constexpr (kUnitWords == 2) unit |= u64(words[1]) << 32;
    Codec::unpack(unit, terms[i / kUnits] + i % kUnits * Codec::kCount);
  }
  hooks.template before<Codec>(terms);
  if constexpr (kRows > 1) fold_halves<Operator, kRows / 2, kResults>(terms, results);
  hooks.template after<Codec, kResults>(terms);
  UNISONO_UNROLL
  for (u32 i = 0; i < kResults * kUnits; i++) {
    u32* words = rows[i / kUnits] + i % kUnits * kUnitWords;
    const Unit unit = Codec::pack(terms[i / kUnits] + i % kUnits * Codec::kCount);
    words[0] = u32(unit);
    if constexpr (kUnitWords == 2) words[1] = u32(unit >> 32);
  }
}

// Leaves `results` rows, a power of two that is at most `kResults`.
template <class Codec, class Operator, u32 kResults, u32 kRows, u32 kWords, class Hooks>
UNISONO_DEVICE void fold_as(u32 (&rows)[kRows][kWords], u32 results, const Hooks& hooks) {
  if constexpr (Codec::kCount == 1 || (Codec::kCount == 2 && Codec::kIsFloat)) {
    fold_units<Codec, Operator, kResults, kWords * 4 / sizeof(typename Codec::Unit)>(rows, results, hooks);
  } else {
    // The code for bytes and short integers is long, and slow to compile. So the words take turns in the
    // first column.
    UNISONO_NO_UNROLL
    for (u32 turn = 0; turn < kWords; turn++) {
      fold_units<Codec, Operator, kResults, 1>(rows, results, hooks);
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        const u32 first = rows[row][0];
        UNISONO_UNROLL
        for (u32 at = 0; at < kWords; at++) rows[row][at] = at + 1 < kWords ? rows[row][at + 1] : first;
      }
    }
  }
}

}  // namespace unisono
