// Every operator on every type: picks the fold that an `Arithmetic` names, with its hooks.
#pragma once

#include "layout.h"
#include "unisono/data/fold.h"

namespace unisono {

// `inverse` is the largest word over the divisor.
template <class T>
UNISONO_DEVICE T quotient(T dividend, u32 divisor, T inverse) {
  const T estimate = arch::high_product(dividend, inverse);
  return estimate + (dividend - estimate * divisor >= divisor);
}

template <class T>
UNISONO_DEVICE T accumulator_from_bits(u64 bits) {
  if constexpr (T(0.5) == 0)
    return T(bits);
  else if constexpr (sizeof(T) == 4)
    return arch::float_from_bits(u32(bits));
  else
    return arch::double_from_bits(bits);
}

// The correctly rounded quotient. The remainder of the first estimate is exact, and a quotient by so small a
// number lies too far from a tie for the error of `inverse` to matter. Only a subnormal one can be a tie,
// which elements that are narrower than `T` never give.
template <bool kMayTie, class T>
UNISONO_DEVICE T float_quotient(T dividend, T divisor, T inverse) {
  const T estimate = dividend * inverse, tiny = accumulator_from_bits<T>(1);
  const T largest = accumulator_from_bits<T>(sizeof(T) == 4 ? 0x7f7fffff : 0x7fefffffffffffff);
  // An infinite dividend leaves NaN, for which any number will do.
  const T excess = Least::apply(arch::fused(estimate, divisor, -dividend), largest);
  const bool is_tie = kMayTie && (excess < 0 ? -2 * excess : 2 * excess) == divisor * tiny;
  return arch::fused(is_tie ? (excess < 0 ? tiny : -tiny) : -excess, is_tie ? T(0.5) : inverse, estimate);
}

// The scalars by which this wave's rows are to be multiplied.
UNISONO_DEVICE u64* row_weights() {
  static UNISONO_SHARED u64 weights[2 * UNISONO_BLOCK / arch::kWave][kRows];
  return weights[arch::thread_index() / arch::kWave];
}

// Pre-multiplies the sources of a sum, and turns it into an average.
struct SumHooks {
  const Arithmetic& arithmetic;
  bool weighs;
  Finish finish;

  template <class Codec, u32 kRowCount, u32 kGroup>
  UNISONO_DEVICE void before(typename Codec::Accumulator (&terms)[kRowCount][kGroup]) const {
    if (!UNISONO_UNLIKELY(weighs)) return;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRowCount; row++) {
      const auto factor = accumulator_from_bits<typename Codec::Accumulator>(row_weights()[row]);
      UNISONO_UNROLL
      for (u32 i = 0; i < kGroup; i++) terms[row][i] *= factor;
    }
  }

  template <class Codec, u32 kResults, u32 kRowCount, u32 kGroup>
  UNISONO_DEVICE void after(typename Codec::Accumulator (&sums)[kRowCount][kGroup]) const {
    using T = typename Codec::Accumulator;
    if (!UNISONO_UNLIKELY(finish != Finish::kNothing)) return;
    const T inverse = accumulator_from_bits<T>(arithmetic.inverse);
    if (Codec::kIsFloat && finish == Finish::kScale) {
      UNISONO_UNROLL
      for (u32 i = 0; i < kResults * kGroup; i++) sums[i / kGroup][i % kGroup] *= inverse;
      return;
    }
    UNISONO_UNROLL
    for (u32 i = 0; i < kResults * kGroup; i++) {
      T& sum = sums[i / kGroup][i % kGroup];
      if constexpr (Codec::kIsFloat) {
        sum = float_quotient<Codec::kCount == 1>(sum, T(arithmetic.divisor), inverse);
      } else {
        // Toward zero.
        const bool is_negative = sum >> (8 * Codec::kElementBytes - 1) & arithmetic.is_signed;
        const T magnitude = (is_negative ? 0 - sum : sum) & Codec::kMask;
        const T average = quotient(magnitude, arithmetic.divisor, inverse);
        sum = is_negative ? 0 - average : average;
      }
    }
  }
};

// The bits by which a sum leaves a source as it is.
UNISONO_DEVICE u64 unit_weight(const Arithmetic& arithmetic) {
  const Format format = Format(arithmetic.format);
  return format >= Format::kI8 ? 1 : format == Format::kF64 ? arch::bits_of(1.0) : arch::bits_of(1.0f);
}

template <u32 kCount, u32 kRowCount, u32 kWords>
UNISONO_DEVICE void flip_rows(u32 (&rows)[kRowCount][kWords], const Arithmetic& arithmetic) {
  // FNUZ has no -0, and its NaN lies in that place.
  const bool spares_zero = UNISONO_FNUZ_FP8 && (Format(arithmetic.format) == Format::kE4M3 ||
                                                Format(arithmetic.format) == Format::kE5M2);
  UNISONO_UNROLL
  for (u32 i = 0; i < kCount * kWords; i++) {
    u32& word = rows[i / kWords][i % kWords];
    word ^= u32(arithmetic.flip >> i % 2 * 32) & (spares_zero ? (word & 0x7f7f7f7fu) + 0x7f7f7f7fu : ~0u);
  }
}

template <u32 kWords>
UNISONO_DEVICE void fill_row(u32 (&row)[kWords], u64 pattern) {
  UNISONO_UNROLL
  for (u32 i = 0; i < kWords; i++) row[i] = u32(pattern >> i % 2 * 32);
}

template <class Codec, u32 kResults, u32 kRowCount, u32 kWords, class Hooks>
UNISONO_DEVICE void fold_format(u32 (&rows)[kRowCount][kWords], u32 results, Fold fold, const Hooks& hooks) {
  if (fold == Fold::kAdd) return fold_as<Codec, Add, kResults>(rows, results, hooks);
  if (fold == Fold::kLeast) return fold_as<Codec, Least, kResults>(rows, results, NoHooks{});
  fold_as<Codec, Multiply, kResults>(rows, results, NoHooks{});
}

// Reduces the rows into the first `results` of them.
template <u32 kResults, u32 kRowCount, u32 kWords>
UNISONO_DEVICE void fold_rows(u32 (&rows)[kRowCount][kWords], u32 results, const SumHooks& hooks) {
  const Arithmetic& arithmetic = hooks.arithmetic;
  const Fold fold = Fold(arithmetic.fold);
  const Format format = Format(arithmetic.format);
  const bool flips = arithmetic.flip != 0;
  if (flips) flip_rows<kRowCount>(rows, arithmetic);
  if (format == Format::kF32) {
    fold_format<Float32, kResults>(rows, results, fold, hooks);
  } else if (format == Format::kBF16) {
    fold_format<BFloat16, kResults>(rows, results, fold, hooks);
  } else if (fold == Fold::kAnd) {
    fold_as<Integer32, And, kResults>(rows, results, NoHooks{});
  } else if (fold == Fold::kXor) {
    fold_as<Integer32, Xor, kResults>(rows, results, NoHooks{});
  } else {
    switch (format) {
#define UNISONO_FOLD(name, Codec)                             \
  case Format::name:                                          \
    fold_format<Codec, kResults>(rows, results, fold, hooks); \
    break
      UNISONO_FOLD(kF16, Float16);
      UNISONO_FOLD(kF64, Float64);
      UNISONO_FOLD(kE4M3, Float8E4M3);
      UNISONO_FOLD(kE5M2, Float8E5M2);
      UNISONO_FOLD(kI8, Integer8);
      UNISONO_FOLD(kI16, Integer16);
      UNISONO_FOLD(kI32, Integer32);
#undef UNISONO_FOLD
      default:
        fold_format<Integer64, kResults>(rows, results, fold, hooks);
    }
  }
  if (flips) flip_rows<kResults>(rows, arithmetic);
}

// Calls `work` with the codec of a format of narrow floats.
template <class Work>
UNISONO_DEVICE void with_narrow_codec(Format format, Work work) {
  if (format == Format::kBF16) return work(BFloat16{});
  if (format == Format::kF16) return work(Float16{});
  format == Format::kE4M3 ? work(Float8E4M3{}) : work(Float8E5M2{});
}

// Turns the four narrow floats at the start of a row into float32, and back.
template <class Codec>
UNISONO_DEVICE void widen_row(u32 (&row)[4]) {
  float values[4];
  UNISONO_UNROLL
  for (u32 i = 0; i < 4 / Codec::kCount; i++) Codec::unpack(row[i], values + i * Codec::kCount);
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) row[i] = arch::bits_of(values[i]);
}

template <class Codec>
UNISONO_DEVICE void narrow_row(u32 (&row)[4]) {
  float values[4];
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) values[i] = arch::float_from_bits(row[i]);
  UNISONO_UNROLL
  for (u32 i = 0; i < 4 / Codec::kCount; i++) row[i] = Codec::pack(values + i * Codec::kCount);
}

// The same, out of line. Other formats are their own accumulators.
UNISONO_DEVICE_OUTLINED Vector widen(u32 low, u32 high, Format format) {
  Vector row{{low, high}};
  if (format != Format::kF32 && format != Format::kF64 && format < Format::kI8)
    with_narrow_codec(format, [&](auto codec) { widen_row<decltype(codec)>(row.word); });
  return row;
}

UNISONO_DEVICE_OUTLINED u64 narrow(Vector row, Format format) {
  with_narrow_codec(format, [&](auto codec) { narrow_row<decltype(codec)>(row.word); });
  return row.word[0] | u64(row.word[1]) << 32;
}

// A rank's pre-multiplier, as the bits of an accumulator.
UNISONO_DEVICE_OUTLINED u64 weight_of(u64 scalar, bool is_address, u32 bytes, Format format) {
  if (is_address) {
    scalar = bytes == 8   ? arch::load<u64>(scalar)
             : bytes == 4 ? arch::load<u32>(scalar)
             : bytes == 2 ? arch::load<u16>(scalar)
                          : arch::load<u8>(scalar);
  }
  const Vector row = widen(u32(scalar), u32(scalar >> 32), format);
  return row.word[0] | u64(row.word[1]) << 32;
}

}  // namespace unisono
