// Reductions: each member combines its share of all sources, and then fetches the other shares.
//
// The codecs and operators are those of the data loop, and the order is the same: pairwise by member number.
#pragma once

#include "unisono/data/fold.h"
#include "unisono/shmem/collectives.h"

namespace unisono::shmem::detail {

template <class Codec>
UNISONO_DEVICE u64 widen_as(u64 bits) {
  float values[Codec::kCount];
  Codec::unpack(u32(bits), values);
  return arch::bits_of(values[0]);
}

template <class Codec>
UNISONO_DEVICE u64 narrow_as(u64 accumulator) {
  const float values[Codec::kCount] = {copy_bits<float>(accumulator)};
  return Codec::pack(values);
}

// An accumulator holds a float, a double, or an integer that is extended to 64 bits.
UNISONO_DEVICE u64 widen(Type type, u64 bits) {
  if (type == Type::kF16) return widen_as<Float16>(bits);
  if (type == Type::kBF16) return widen_as<BFloat16>(bits);
  return !is_float(type) && is_signed(type) ? sign_extend(bits, bytes_of(type)) : bits;
}

UNISONO_DEVICE u64 narrow(Type type, u64 accumulator) {
  return type == Type::kF16    ? narrow_as<Float16>(accumulator)
         : type == Type::kBF16 ? narrow_as<BFloat16>(accumulator)
                               : accumulator;
}

// As in the data loop, flipping some bits on the way in and out turns one operator into another.
template <class Operator, class T>
UNISONO_DEVICE u64 apply(u64 left, u64 right, u64 flip = 0) {
  return copy_bits<u64>(Operator::apply(copy_bits<T>(left ^ flip), copy_bits<T>(right ^ flip))) ^ flip;
}

template <class T>
UNISONO_DEVICE u64 combine_as(Reduce op, u64 left, u64 right, u64 flip_for_min, u64 flip_for_max) {
  if (op == Reduce::kSum) return apply<Add, T>(left, right);
  if (op == Reduce::kProduct) return apply<Multiply, T>(left, right);
  return apply<Least, T>(left, right, op == Reduce::kMin ? flip_for_min : flip_for_max);
}

UNISONO_RARE u64 combine(Type type, Reduce op, u64 left, u64 right) {
  constexpr u64 kSign = 1ull << 63;
  if (op == Reduce::kReplace) return right;
  if (type == Type::kF64) return combine_as<double>(op, left, right, 0, kSign);
  if (is_float(type)) return combine_as<float>(op, left, right, 0, kSign >> 32);
  if (op == Reduce::kAnd || op == Reduce::kOr)
    return apply<And, u64>(left, right, op == Reduce::kOr ? ~0ull : 0);
  if (op == Reduce::kXor) return apply<Xor, u64>(left, right);
  const u64 sign = is_signed(type) ? kSign : 0;
  return combine_as<u64>(op, left, right, sign, ~sign);
}

// Combines the `terms` elements that `load` gives. The partial results carry as the digits of a counter do.
template <class Load>
UNISONO_DEVICE u64 combine_all(Type type, Reduce op, i32 terms, Load load) {
  constexpr u32 kLevels = 15;
  static_assert(kMostPes < 1 << kLevels);
  u64 partials[kLevels];
  u32 depth = 0;
  UNISONO_NO_UNROLL
  for (i32 term = 0; term < terms; term++) {
    u64 value = widen(type, load(term));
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
  // Under RO the operands are first brought into the team's scratch, a piece at a time. Those of a team that
  // is too large for that are fetched one by one.
  const bool is_staged = is_offloaded(pe) && members.size <= i32(kMeetingRadix);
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
    for (u64 at = size * Threads::lane(); at < piece; at += size * Threads::lanes()) {
      const auto load = [&](i32 member) {
        if (is_staged) return arch::load_word(scratch + member * most + at, size);
        return atomic(pe, Atomic::kFetch, from + done + at, size, 0, 0, world_number(members, member), true);
      };
      arch::store_any(to + done + at, size, combine_all(type, op, members.size, load));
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
