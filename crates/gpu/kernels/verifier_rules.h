// Makes one element of an exact input or result: the twin of the numeric crate's `exact/rules.rs`.
//
// That file explains links, positions and active ranks, and `exact/recipe.rs` explains the recipe's fields.
#pragma once

#include "unisono/arch.h"
#include "unisono/data/elements.h"

namespace unisono::verifier {

enum class Rule : u32 {
  kBits,
  kIntegerSum,
  kIntegerProduct,
  kXor,
  kUnion,
  kExtreme,
  kFloatSum,
  kFloatProduct
};
enum class DType : u32 {
  kI8,
  kU8,
  kI16,
  kU16,
  kI32,
  kU32,
  kI64,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  kF8E4M3 = UNISONO_FNUZ_FP8 ? 14 : 12,
  kF8E5M2
};
enum class Op : u32 { kSum, kProduct, kMin, kMax, kAverage, kPreMulSum, kAnd, kOr, kXor };

constexpr u32 kResult = ~0u;
constexpr u64 kSpare = 1ull << 32;

struct Recipe {
  u64 key;
  u64 factor;
  u64 base_mask;
  u64 noise_mask;
  u64 last_place;
  Rule rule;
  DType dtype;
  Op op;
  u32 width;
  u32 mantissa_bits;
  i32 bias;
  u32 ranks;
  u32 rank;
  u32 active;
  i32 lowest_exponent;
  u32 exponents;
  u32 padding;
};

struct Site {
  u64 key;
  u32 from, to;
};

UNISONO_DEVICE u64 draw(u64 key, u64 counter) {
  u64 bits = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
  return bits ^ bits >> 31;
}

UNISONO_DEVICE u64 below(u64 random, u64 limit) {
  u64 fraction = random >> 32;
  return fraction * (limit >> 32) + (fraction * u32(limit) >> 32);
}

UNISONO_DEVICE u32 lesser(u32 left, u32 right) { return left < right ? left : right; }
UNISONO_DEVICE u64 low_bits(u32 count) { return (1ull << count) - 1; }
UNISONO_DEVICE u64 link(Site site, u32 position) { return draw(site.key, position); }
UNISONO_DEVICE u64 sign_bit(const Recipe& recipe) { return 1ull << (recipe.width - 1); }
UNISONO_DEVICE u64 element_mask(const Recipe& recipe) { return ~0ull >> (64 - recipe.width); }

UNISONO_DEVICE bool is_signed_integer(DType dtype) {
  return dtype == DType::kI8 || dtype == DType::kI16 || dtype == DType::kI32 || dtype == DType::kI64;
}

UNISONO_DEVICE Site site_of(const Recipe& recipe, u64 index) {
  u64 key = draw(recipe.key, index);
  if (recipe.rank == kResult) return {key, 0, recipe.ranks};
  u32 from = recipe.rank;
  if (recipe.active < recipe.ranks) {
    u32 start = u32(index % recipe.ranks * recipe.active % recipe.ranks);
    from = from < start ? from + recipe.ranks - start : from - start;
  }
  return {key, from, from + 1};
}

UNISONO_DEVICE u64 inverse(u64 odd) {
  u64 guess = odd * 3 ^ 2;
  for (u32 step = 0; step < 4; step++) guess *= 2 - odd * guess;
  return guess;
}

UNISONO_DEVICE u64 bitwise_union(const Recipe& recipe, Site site) {
  u64 shift = below(draw(site.key, kSpare), recipe.width / 2 + 1);
  u64 common = site.key & ~(low_bits(recipe.active) << shift);
  u64 share = site.from == 0 ? common : common & link(site, site.from);
  u64 owned = low_bits(lesser(site.to, recipe.active)) ^ low_bits(lesser(site.from, recipe.active));
  u64 bits = share | owned << shift;
  return recipe.op == Op::kAnd ? ~bits : bits;
}

UNISONO_DEVICE u64 extreme(const Recipe& recipe, Site site) {
  u64 place = below(site.key, recipe.last_place);
  if (site.from != 0) place += 1 + below(link(site, site.from), recipe.last_place - place);
  if (recipe.op == Op::kMax) place = recipe.last_place - place;
  u64 sign = sign_bit(recipe);
  if (recipe.mantissa_bits == 0) return is_signed_integer(recipe.dtype) ? place ^ sign : place;
  u64 first_positive = recipe.last_place / 2 + 1;
  u64 with_sign = place < first_positive ? sign | (first_positive - 1 - place) : place - first_positive;
  return with_sign + (1ull << recipe.mantissa_bits);
}

UNISONO_DEVICE i64 term(const Recipe& recipe, Site site) {
  u32 from = lesser(site.from, recipe.active);
  u32 to = lesser(site.to, recipe.active);
  i64 noise = i64(link(site, to) & recipe.noise_mask) - i64(link(site, from) & recipe.noise_mask);
  i64 base = i64((site.key & recipe.base_mask) | 1);
  i64 sum = i64(to - from) * base + noise;
  return site.key >> 63 == 0 ? sum : -sum;
}

// The bits of integer * 2^exponent, which must be zero or normal, and need no rounding.
UNISONO_DEVICE u64 make_float(const Recipe& recipe, i64 integer, i32 exponent) {
  if (integer == 0) return 0;
  u64 fields = arch::bits_of(double(integer < 0 ? -integer : integer)) >> (52 - recipe.mantissa_bits);
  u64 rebias = u64(i64(exponent + recipe.bias - 1023)) << recipe.mantissa_bits;
  return (fields + rebias) | (integer < 0 ? sign_bit(recipe) : 0);
}

UNISONO_DEVICE u64 float_sum(const Recipe& recipe, Site site) {
  i32 exponent = recipe.lowest_exponent + i32(below(draw(site.key, kSpare), recipe.exponents));
  return make_float(recipe, term(recipe, site) * i64(recipe.factor), exponent);
}

UNISONO_DEVICE u64 float_product(const Recipe& recipe, Site site) {
  u64 spare = draw(site.key, kSpare);
  i64 significand = 1;
  i32 exponent = i32(term(recipe, site));
  for (u32 position = site.from; position < lesser(site.to, 2); position++) {
    u32 bits = (recipe.mantissa_bits - position) / 2;
    significand *= i64(1ull << bits | (spare >> 32 * position & low_bits(bits)));
    exponent -= i32(bits);
  }
  bool negative = (link(site, site.to) ^ link(site, site.from)) >> 63;
  return make_float(recipe, negative ? -significand : significand, exponent);
}

UNISONO_DEVICE u64 apply_rule(const Recipe& recipe, Site site) {
  switch (recipe.rule) {
    case Rule::kIntegerSum:
      return (link(site, site.to) - link(site, site.from)) * recipe.factor;
    case Rule::kIntegerProduct:
      return (link(site, site.to) | 1) * inverse(link(site, site.from) | 1);
    case Rule::kXor:
      return link(site, site.to) ^ link(site, site.from);
    case Rule::kUnion:
      return bitwise_union(recipe, site);
    case Rule::kExtreme:
      return extreme(recipe, site);
    case Rule::kFloatSum:
      return float_sum(recipe, site);
    case Rule::kFloatProduct:
      return float_product(recipe, site);
    default:
      return site.key;
  }
}

template <class Element>
UNISONO_DEVICE u64 float_average(u64 sum, u32 ranks) {
  typename Element::Accumulator values[Element::kCount];
  Element::unpack(typename Element::Unit(sum), values);
  values[0] /= typename Element::Accumulator(ranks);
  return Element::pack(values);
}

UNISONO_DEVICE u64 average(const Recipe& recipe, u64 sum) {
  switch (recipe.dtype) {
    case DType::kF16:
      return float_average<Float16>(sum, recipe.ranks);
    case DType::kBF16:
      return float_average<BFloat16>(sum, recipe.ranks);
    case DType::kF32:
      return float_average<Float32>(sum, recipe.ranks);
    case DType::kF64:
      return float_average<Float64>(sum, recipe.ranks);
    case DType::kF8E4M3:
      return float_average<Float8E4M3>(sum, recipe.ranks);
    case DType::kF8E5M2:
      return float_average<Float8E5M2>(sum, recipe.ranks);
    default:
      bool negative = is_signed_integer(recipe.dtype) && (sum & sign_bit(recipe));
      u64 quotient = (negative ? (0 - sum) & element_mask(recipe) : sum) / recipe.ranks;
      return negative ? 0 - quotient : quotient;
  }
}

// The bits of the element at `index`, zero-extended.
UNISONO_DEVICE u64 element(const Recipe& recipe, u64 index) {
  u64 bits = apply_rule(recipe, site_of(recipe, index)) & element_mask(recipe);
  if (recipe.rank == kResult && recipe.op == Op::kAverage) bits = average(recipe, bits);
  return bits & element_mask(recipe);
}

}  // namespace unisono::verifier
