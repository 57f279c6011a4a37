// A step with its addresses worked out, and how it is cut into tiles.
//
// A wave moves one tile at a time, with eight rows of up to 16 bytes in each lane. The rows are shared out
// between the sources and the tile's depth, so that as many loads are in flight whatever their number.
#pragma once

#include "data/arithmetic.h"
#include "data/flags.h"

namespace unisono {

constexpr u32 kCacheLine = 128;

// An operand, with its address worked out.
struct alignas(16) Endpoint {
  u64 address;
  // For packets, the flag that they carry.
  u32 flag;
  u8 sender;
  // Whether it holds accumulators, whether its data carries flags, and whether it should leave the cache
  // first.
  bool is_partial, is_flagged, streams;
};

// A step with its endpoints: first the sources, then the destinations.
struct alignas(16) Move {
  u32 bytes, tiles;
  u8 first_endpoint, sources, destinations;
  // A tile is 2^`depth_shift` rows deep.
  u8 depth_shift;
  // The first tile begins this many bytes early. A wave that stores whole cache lines spares the memory a
  // read of their other parts.
  u8 lead;
  // A lane's row holds 2^`row_shift` bytes of elements. Under 16 they are packets, or are widened as they
  // load.
  u8 row_shift;
  bool is_flagged : 1, is_ragged : 1, reduces : 1, widens : 1, leaves_partials : 1;
  // Whether its tiles are regular, apart from a ragged first or last one.
  bool is_regular : 1, has_head : 1, has_tail : 1;
};

// A move has at least one.
template <class Work>
UNISONO_DEVICE void each_destination(const Move& move, const Endpoint* endpoints, Work work) {
  u32 i = 0;
  UNISONO_NO_UNROLL
  do work(Endpoint(endpoints[move.sources + i]));
  while (++i < move.destinations);
}

enum class Frame { kLine, kPacket };

// The low bits by which the endpoints differ from `lead`.
UNISONO_DEVICE_OUTLINED u32 find_skews(const Endpoint* endpoints, u32 count, u32 lead) {
  arch::assume_shared(endpoints);
  u32 skews = 0;
  UNISONO_NO_UNROLL
  for (u32 i = 0; i < count; i++) skews |= u32(endpoints[i].address) - lead;
  return skews;
}

// Sets the rest of a move whose length, endpoints and first three flags are set. `is_ragged` may start as
// false only if every endpoint is aligned to 16 bytes.
template <Frame kFrame>
UNISONO_DEVICE void lay_out(Move& move, const Endpoint* endpoints, const Arithmetic* arithmetic) {
  const Endpoint* own = endpoints + move.first_endpoint;
  move.depth_shift = !move.reduces ? 3 : move.sources <= 2 ? 2 : move.sources <= 4 ? 1 : 0;
  move.row_shift = move.widens                                   ? 1 + arithmetic->element_bytes
                   : move.is_flagged && kFrame == Frame::kPacket ? 3
                                                                 : 4;
  move.lead = move.is_flagged || move.widens ? 0 : own[move.sources].address % kCacheLine;
  const u32 skews =
      UNISONO_UNLIKELY(move.is_ragged) ? find_skews(own, move.sources + move.destinations, move.lead) : 0;
  move.is_ragged = skews % (1u << move.row_shift) != 0;
  // The least that the loops for regular tiles can move.
  const u32 grain = move.is_ragged && !move.reduces ? 4 : 16;
  u32 positions = (move.lead + move.bytes + (1u << move.row_shift) - 1) >> move.row_shift;
  if (move.is_flagged && kFrame == Frame::kLine)
    positions = (positions + kLineLanes - 2) / (kLineLanes - 1) * kLineLanes;
  move.leaves_partials = own[move.sources].is_partial;
  move.is_regular = (skews & (grain - 1)) == 0 && !move.is_flagged && move.sources <= kRows;
  move.has_head = (move.lead & (grain - 1)) != 0;
  move.has_tail = ((move.lead + move.bytes) & (grain - 1)) != 0;
  const bool stays = !move.reduces && move.destinations == 1 && own[0].address == own[1].address;
  move.tiles = stays || move.bytes == 0 ? 0 : ((positions - 1) / arch::kWave >> move.depth_shift) + 1;
}

}  // namespace unisono
