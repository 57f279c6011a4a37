// What a wave does as one: choosing among a few things, and carrying a piece of a row.
#pragma once

#include "experts/layout.h"
#include "unisono/shmem/links.h"

namespace unisono::experts {

UNISONO_DEVICE u32 lane() { return arch::thread_index() % arch::kWave; }
UNISONO_DEVICE u32 wave() { return arch::thread_index() / arch::kWave; }
UNISONO_DEVICE u32 waves() { return arch::block_size() / arch::kWave; }
UNISONO_DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
UNISONO_DEVICE u32 divide_up(u32 a, u32 b) { return (a + b - 1) / b; }

UNISONO_DEVICE u32 count_bits(u64 bits) {
  bits -= bits >> 1 & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
  return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

// The lanes test the numbers below `count` side by side. The whole wave then visits those that pass, in
// order.
template <class Test, class Visit>
UNISONO_DEVICE void for_each_passing(u32 count, Test test, Visit visit) {
  UNISONO_NO_UNROLL
  for (u32 first = 0; first < count; first += arch::kWave) {
    UNISONO_NO_UNROLL
    for (u64 left = arch::ballot(first + lane() < count && test(first + lane())); left != 0; left &= left - 1)
      visit(first + count_bits((left - 1) & ~left));
  }
}

// One of the equal runs of a row, in a wave's registers. Its loads are all in flight at once.
template <u32 kMostVectors>
struct PieceOf {
  static constexpr u32 kVectors = kMostVectors, kStep = 16 * arch::kWave;

  u32 start, end;
  u32 words[kVectors][4] = {};

  static UNISONO_DEVICE u32 count(u32 row_bytes) { return divide_up(row_bytes, kVectors * kStep); }

  UNISONO_DEVICE PieceOf(u32 number, u32 row_bytes) {
    const u32 bytes = divide_up(row_bytes, count(row_bytes) * kStep) * kStep;
    start = number * bytes + 16 * lane();
    end = least(row_bytes, (number + 1) * bytes);
  }

  UNISONO_DEVICE void load(u64 row) {
    UNISONO_UNROLL
    for (u32 i = 0; i < kVectors; i++)
      arch::load_if<false>(start + i * kStep < end, row + start + i * kStep, words[i]);
  }

  // Outputs stream, which leaves the cache to the staging.
  template <bool kStreams>
  UNISONO_DEVICE void store(u64 row) const {
    UNISONO_UNROLL
    for (u32 i = 0; i < kVectors; i++) {
      const Vector data = {{words[i][0], words[i][1], words[i][2], words[i][3]}};
      arch::store_if<kStreams>(start + i * kStep < end, row + start + i * kStep, data);
    }
  }
};

using Piece = PieceOf<16>;

// Puts a short run of 4-byte words, or any run to a rank that only requests reach.
UNISONO_DEVICE void put_words(const Pe& pe, u64 to, u64 from, u32 bytes, u32 rank) {
  using namespace shmem;
  if (!detail::is_mapped(pe, rank))
    return detail::offload_transfer<Scope::kWave, shmem::Kind::kPut>(pe, to, from, bytes, rank);
  to = detail::on_peer(pe, to, rank);
  UNISONO_NO_UNROLL
  for (u32 first = 4 * lane(); first < bytes; first += 16 * arch::kWave) {
    u32 words[4];
    UNISONO_UNROLL
    for (u32 i = 0, at = first; i < 4; i++, at += 4 * arch::kWave)
      words[i] = at < bytes ? arch::load<u32>(from + at) : 0;
    UNISONO_UNROLL
    for (u32 i = 0, at = first; i < 4; i++, at += 4 * arch::kWave)
      if (at < bytes) arch::store<u32>(to + at, words[i]);
  }
}

}  // namespace unisono::experts
