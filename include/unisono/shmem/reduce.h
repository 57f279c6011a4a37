// Reductions: each member combines its share of all sources, and then fetches the other shares.
//
// The arithmetic is that of the other collectives: pairwise by member number, with 16-bit floats accumulated
// in 32 bits, and with a minimum and a maximum that ignore NaN and put -0 below +0.
#pragma once

#include "unisono/shmem/collectives.h"

namespace unisono::shmem::detail {

// An accumulator holds a float, a double, or an integer that is extended to 64 bits.
UNISONO_DEVICE u64 widen(Type type, u64 bits) {
  if (type == Type::kF16) return copy_bits<u64>(arch::widen_f16(bits).low);
  if (type == Type::kBF16) return bits << 16;
  return !is_float(type) && is_signed(type) ? sign_extend(bits, bytes_of(type)) : bits;
}

UNISONO_DEVICE u64 narrow(Type type, u64 accumulator) {
  const FloatPair pair = {copy_bits<float>(accumulator), 0};
  return type == Type::kF16    ? arch::narrow_f16(pair)
         : type == Type::kBF16 ? arch::narrow_bf16(pair)
                               : accumulator;
}

template <class Float>
UNISONO_DEVICE u64 combine_floats(Reduce op, u64 left_bits, u64 right_bits) {
  const Float left = copy_bits<Float>(left_bits), right = copy_bits<Float>(right_bits);
  if (op == Reduce::kSum) return copy_bits<u64>(left + right);
  if (op == Reduce::kProduct) return copy_bits<u64>(left * right);
  if (left != left || right != right) return left != left ? right_bits : left_bits;
  if (left == right) return op == Reduce::kMin ? left_bits | right_bits : left_bits & right_bits;
  return (left < right) == (op == Reduce::kMin) ? left_bits : right_bits;
}

UNISONO_RARE u64 combine(Type type, Reduce op, u64 left, u64 right) {
  if (op == Reduce::kReplace) return right;
  if (type == Type::kF64) return combine_floats<double>(op, left, right);
  if (is_float(type)) return combine_floats<float>(op, left, right);
  if (op == Reduce::kSum) return left + right;
  if (op == Reduce::kProduct) return left * right;
  if (op == Reduce::kAnd) return left & right;
  if (op == Reduce::kOr) return left | right;
  if (op == Reduce::kXor) return left ^ right;
  const bool is_less = is_signed(type) ? i64(left) < i64(right) : left < right;
  return is_less == (op == Reduce::kMin) ? left : right;
}

// Combines `terms` elements that lie `spacing` apart, but for each one's `shift`. The partial results carry
// as the digits of a counter do.
template <class Shift>
UNISONO_DEVICE u64 combine_all(Type type, Reduce op, u64 first, i64 spacing, i32 terms, Shift shift) {
  constexpr u32 kLevels = 9;
  static_assert(kMostPes < 1 << kLevels);
  u64 partials[kLevels];
  u32 depth = 0;
  UNISONO_NO_UNROLL
  for (i32 term = 0; term < terms; term++) {
    u64 value = widen(type, arch::load_word(first + term * spacing + shift(term), bytes_of(type)));
    const bool is_last = term == terms - 1;
    UNISONO_NO_UNROLL
    for (i32 carries = term; depth > 0 && (is_last || carries % 2 == 1); carries /= 2) {
      value = combine(type, op, partials[--depth], value);
    }
    partials[depth++] = value;
  }
  return narrow(type, partials[0]);
}

// `to` and `from` may be the same, since only a share's own member reads that share of the sources.
template <Scope kScope>
UNISONO_RARE bool reduce(const Pe& pe, Team team, u64 to, u64 from, u64 bytes, Type type, Reduce op) {
  using Threads = Group<kScope>;
  const Members members = members_of(pe, team);
  const u64 share = ((bytes + members.size - 1) / members.size + 15) / 16 * 16;
  const auto start_of = [&](i32 member) { return member * share < bytes ? member * share : bytes; };
  // Under RO the operands are first brought into the team's scratch, a piece at a time.
  const bool is_staged = is_offloaded(pe);
  const u64 scratch = pe.heap + sizeof(Header) + u64(team) * kScratchBytes;
  const u64 most = is_staged ? kScratchBytes / members.size / 16 * 16 : share;
  const u32 size = bytes_of(type);

  if (!meet_outlined<kScope>(pe, team)) return false;
  for (u64 done = start_of(members.own), end = start_of(members.own + 1); done < end; done += most) {
    const u64 piece = end - done < most ? end - done : most;
    for (i32 member = 0; is_staged && member < members.size; member++) {
      fetch<kScope>(pe, scratch + member * most, from + done, piece, world_number(members, member));
    }
    Threads::sync();
    const u64 first = is_staged ? scratch : on_peer(pe, from + done, members.start);
    const i64 spacing = is_staged ? most : i64(members.stride) * pe.stride;
    const auto shift = [=, &pe](i32 term) -> u64 {
      if (arch::kHeapsAreEvenlySpaced || is_staged) return 0;
      return on_peer(pe, from + done, world_number(members, term)) - (first + term * spacing);
    };
    for (u64 at = size * Threads::lane(); at < piece; at += size * Threads::lanes()) {
      arch::store_any(to + done + at, size, combine_all(type, op, first + at, spacing, members.size, shift));
    }
    Threads::sync();
  }
  if (!meet_outlined<kScope>(pe, team)) return false;
  for (i32 turn = 1; turn < members.size; turn++) {
    const i32 member = (members.own + turn) % members.size;
    const u64 part = to + start_of(member);
    fetch<kScope>(pe, part, part, start_of(member + 1) - start_of(member), world_number(members, member));
  }
  return meet_outlined<kScope>(pe, team);
}

}  // namespace unisono::shmem::detail
