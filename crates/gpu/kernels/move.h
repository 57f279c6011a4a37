// The data loop: reads up to eight sources, sums them or copies the only one, and writes any number of
// destinations. Each lane keeps eight 16-byte loads in flight.
#pragma once

#include "rounds.h"
#include "sum.h"
#include "unisono/realign.h"

namespace unisono {

constexpr u32 kRows = 8;
constexpr u32 kCacheLine = 128;
constexpr u32 kShortMoveBytes = 16 << 10;
constexpr u32 kMostEdgeBytes = 64;  // Two margins and two partial vectors.
constexpr u32 kSweepsWorthDrawing = 4;
constexpr u32 kLineLanes = 8;
constexpr u32 kLineData = 16 * (kLineLanes - 1);

// The whole waves that share a step.
struct Team {
  u32 lane, lanes;
};

// How a team shares out the positions of a move.
struct Course {
  Team team;
  // It begins this many positions early. A wave that stores whole cache lines spares the memory a read of
  // their other parts.
  u32 lead = 0;
  // If not 0, a word that holds 0 between moves, from which the waves of a long move draw their next tile.
  // Multiprocessors differ in bandwidth, so equal shares would leave the quick ones idle at the end.
  u64 tickets = 0;
};

// A step with its addresses: first the sources, then the destinations.
struct Move {
  const u64* addresses;
  const Operand* operands;  // Needed only where slots carry flags.
  u32 sources, destinations;
  u64 bytes;
};

struct Summation {
  u64 identity;
  u32 dtype, element_bytes;
  float scale;
};

UNISONO_DEVICE Vector repeat(u64 pattern) {
  return {{u32(pattern), u32(pattern >> 32), u32(pattern), u32(pattern >> 32)}};
}
UNISONO_DEVICE bool holds_line_flag(Vector share, u64 round) {
  return share.word[2] == u32(round) && share.word[3] == u32(round >> 32);
}

UNISONO_DEVICE void store_bytes(u64 address, Vector data, u32 bytes) {
  UNISONO_NO_UNROLL
  for (u32 i = 0; i < bytes; i++) {
    arch::store<u8>(address + i, u8(data.word[0]));
    data = realign(data, Vector{}, 1);
  }
}

UNISONO_DEVICE_OUTLINED void store_skewed(u64 address, Vector data) {
  if (address % 2 != 0) return store_bytes(address, data, 16);
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) {
    if (address % 4 == 0) {
      arch::store<u32>(address + 4 * i, data.word[i]);
    } else {
      arch::store<u16>(address + 4 * i, u16(data.word[i]));
      arch::store<u16>(address + 4 * i + 2, u16(data.word[i] >> 16));
    }
  }
}

UNISONO_DEVICE u64 load_element(u64 address, u32 bytes) {
  if (bytes == 8) return arch::load<u64>(address);
  return bytes == 4   ? arch::load<u32>(address)
         : bytes == 2 ? arch::load<u16>(address)
                      : arch::load<u8>(address);
}

// A way of walking a move says which positions there are, and how a row is loaded and stored at one. It may
// mark destinations that it stores differently.

// Vectors that are aligned in every operand. Streaming leaves the cache to the slots that have yet to be
// read.
template <bool kStreams>
struct AlignedWalk {
  static constexpr bool kIsRare = false;
  u64 start;
  u32 positions;

  template <u32 kWidth>
  UNISONO_DEVICE bool load(const Move& move, const u64 (&sources)[kWidth], u32 position, u32 stride,
                           Vector (&rows)[kRows]) const {
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const u32 at = position + row / kWidth * stride;
      const u64 address = sources[row % kWidth] + start + 16ull * at;
      if (row % kWidth < move.sources && at < positions) {
        rows[row] = kStreams ? arch::load_streaming(address) : arch::load<Vector>(address);
      }
    }
    return true;
  }
  UNISONO_DEVICE bool is_marked(const Move& move, u32 operand) const {
    return kStreams && move.operands && move.operands[operand].place != kSlot;
  }
  template <bool kMarked>
  UNISONO_DEVICE void store(u64 address, u32 at, Vector data) const {
    if (at >= positions) return;
    address += start + 16ull * at;
    kMarked ? arch::store_streaming(address, data) : arch::store<Vector>(address, data);
  }
};

// Vectors that are aligned in the first destination. A skewed source is put together from two vectors.
struct SkewedWalk {
  static constexpr bool kIsRare = true;
  u64 start;
  u32 positions;

  template <u32 kWidth>
  UNISONO_DEVICE bool load(const Move& move, const u64 (&sources)[kWidth], u32 position, u32 stride,
                           Vector (&rows)[kRows]) const {
    Vector next[kRows];
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      u32 at = position + row / kWidth * stride;
      u64 address = sources[row % kWidth] + start + 16ull * at;
      bool active = row % kWidth < move.sources && at < positions;
      if (active) rows[row] = arch::load<Vector>(address & ~15ull);
      next[row] = active && address % 16 != 0 ? arch::load<Vector>((address & ~15ull) + 16) : Vector{};
    }
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      if (row % kWidth < move.sources)
        rows[row] = realign(rows[row], next[row], (sources[row % kWidth] + start) % 16);
    }
    return true;
  }
  UNISONO_DEVICE bool is_marked(const Move&, u32) const { return false; }
  template <bool>
  UNISONO_DEVICE void store(u64 address, u32 at, Vector data) const {
    if (at >= positions) return;
    address += start + 16ull * at;
    address % 16 == 0 ? arch::store<Vector>(address, data) : store_skewed(address, data);
  }
};

// LL128: a position is a lane's share of a line, and the last share of each line is the flag.
struct LineWalk {
  static constexpr bool kIsRare = true;
  const Context& context;
  u64 round;
  u32 positions;

  static UNISONO_DEVICE bool is_flag(u64 at) { return at % kLineLanes == kLineLanes - 1; }
  static UNISONO_DEVICE u64 data_offset(u64 at) { return 16 * (at - at / kLineLanes); }

  template <u32 kWidth>
  UNISONO_DEVICE bool load(const Move& move, const u64 (&sources)[kWidth], u32 position, u32 stride,
                           Vector (&rows)[kRows]) const {
    for (Patience patience;;) {
      u32 flags = 0;
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        u32 at = position + row / kWidth * stride;
        u64 source = sources[row % kWidth];
        if (row % kWidth >= move.sources) continue;
        if (move.operands[row % kWidth].place == kSlot) {
          rows[row] = arch::load_line(source + 16ull * at, at < positions);
          flags |= u32(at < positions && is_flag(at)) << row;
        } else if (at < positions && !is_flag(at)) {
          rows[row] = arch::load<Vector>(source + data_offset(at));
        }
      }
      bool missing = false;
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++)
        missing |= (flags >> row & 1) && !holds_line_flag(rows[row], round);
      if (!arch::wave_any(missing)) return true;
      if (arch::wave_any(patience.has_run_out(context))) return false;
    }
  }
  UNISONO_DEVICE bool is_marked(const Move& move, u32 operand) const {
    return move.operands[operand].place == kSlot;
  }
  template <bool kIsSlot>
  UNISONO_DEVICE void store(u64 address, u32 at, Vector data) const {
    if (kIsSlot) {
      arch::store_line(address + 16ull * at, is_flag(at) ? repeat(round) : data, at < positions);
    } else if (at < positions && !is_flag(at)) {
      arch::store<Vector>(address + data_offset(at), data);
    }
  }
};

template <u32 kWidth>
struct Rows {
  u32 row[kWidth][4];
};

// One copy serves every walk, since compiling takes as long as the code is.
template <u32 kWidth>
UNISONO_DEVICE_OUTLINED Vector sum_outlined(Rows<kWidth> rows, u32 dtype, float scale) {
  sum_rows<kWidth>(rows.row, dtype, scale);
  return {{rows.row[0][0], rows.row[0][1], rows.row[0][2], rows.row[0][3]}};
}

template <u32 kWidth, bool kMarked, class Walk>
UNISONO_DEVICE void store_rows(const Walk& walk, u64 address, u32 position, u32 stride,
                               const Vector (&rows)[kRows]) {
  UNISONO_UNROLL
  for (u32 row = 0; row < kRows; row += kWidth) {
    walk.template store<kMarked>(address, position + row / kWidth * stride, rows[row]);
  }
}

// Waves stay together, since lines need that.
template <u32 kWidth, class Walk>
UNISONO_DEVICE bool walk_move(const Walk& walk, const Move& move, const Summation& sum, Course course) {
  constexpr u32 kDepth = kRows / kWidth, kTile = kDepth * arch::kWave;
  u64 sources[kWidth];
  UNISONO_UNROLL
  for (u32 i = 0; i < kWidth; i++) sources[i] = move.addresses[i < move.sources ? i : 0];
  const u32 lane = course.team.lane % arch::kWave, sweep = kDepth * course.team.lanes;
  const u32 end = walk.positions + course.lead;
  const bool draws = course.tickets != 0 && end > kSweepsWorthDrawing * sweep;
  const u32 stride = draws ? arch::kWave : course.team.lanes;
  UNISONO_NO_UNROLL
  for (u32 wave_at = (course.team.lane - lane) * (draws ? kDepth : 1); wave_at < end;) {
    const u32 ticket = draws && lane == 0 ? u32(arch::fetch_add(course.tickets, 1)) : 0;
    // Within the lead this wraps around, and so lies past the last position.
    const u32 position = wave_at + lane - course.lead;
    Vector rows[kRows];
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) rows[row] = repeat(sum.identity);
    if (!walk.load(move, sources, position, stride, rows)) return false;
    if constexpr (kWidth > 1) {
      UNISONO_UNROLL
      for (u32 depth = 0; depth < kDepth; depth++) {
        auto& terms = reinterpret_cast<Rows<kWidth>&>(rows[depth * kWidth]);
        if (sum.dtype == kF32) {
          sum_as<Float32, kWidth>(terms.row, sum.scale);
        } else if (wave_at + depth * stride < end) {
          rows[depth * kWidth] = sum_outlined(terms, sum.dtype, sum.scale);
        }
      }
    }
    UNISONO_NO_UNROLL
    for (u32 operand = move.sources; operand < move.sources + move.destinations; operand++) {
      const u64 address = move.addresses[operand];
      if (kWidth == 1 && address == sources[0]) continue;
      if (walk.is_marked(move, operand)) {
        store_rows<kWidth, true>(walk, address, position, stride, rows);
      } else {
        store_rows<kWidth, false>(walk, address, position, stride, rows);
      }
    }
    // One ticket is drawn for each tile.
    if (draws && ticket == (end - 1) / kTile) arch::store_relaxed(course.tickets, 0);
    wave_at = sweep + (draws ? arch::first_in_wave(ticket) * kTile : wave_at);
  }
  return true;
}

// Rare walks leave out a width, which lets the kernel compile sooner.
template <class Walk>
UNISONO_DEVICE bool walk_any_width(const Walk& walk, const Move& move, const Summation& sum, Course course) {
  if (move.sources == 1) return walk_move<1>(walk, move, sum, course);
  if (move.sources == 2) return walk_move<2>(walk, move, sum, course);
  if constexpr (!Walk::kIsRare) {
    if (move.sources <= 4) return walk_move<4>(walk, move, sum, course);
  }
  return walk_move<8>(walk, move, sum, course);
}

// The elements outside [head, tail), one to a lane, from the team's last lanes, which have the least to do.
UNISONO_DEVICE_OUTLINED void move_edges(Move move, Summation sum, Team team, u64 head, u64 tail) {
  const u32 size = move.sources == 1 ? 1 : sum.element_bytes;
  UNISONO_NO_UNROLL
  for (u64 edge = (team.lanes - 1 - team.lane) * size; edge < head + move.bytes - tail;
       edge += team.lanes * size) {
    const u64 at = edge < head ? edge : edge - head + tail;
    Rows<kRows> rows{};
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      u64 element = row < move.sources ? load_element(move.addresses[row] + at, size) : sum.identity;
      rows.row[row][0] = u32(element);
      rows.row[row][1] = u32(element >> 32);
    }
    const Vector result =
        move.sources > 1 ? sum_outlined(rows, sum.dtype, sum.scale) : Vector{{rows.row[0][0]}};
    UNISONO_NO_UNROLL
    for (u32 operand = move.sources; operand < move.sources + move.destinations; operand++) {
      if (move.sources == 1 && move.addresses[operand] == move.addresses[0]) continue;
      store_bytes(move.addresses[operand] + at, result, size);
    }
  }
}

// Whether any operand lies differently from `address` within a vector. The whole wave asks.
UNISONO_DEVICE bool is_skewed(const Move& move, u64 address, Team team) {
  bool skewed = false;
  for (u32 i = team.lane % arch::kWave; i < move.sources + move.destinations; i += arch::kWave) {
    skewed |= (move.addresses[i] ^ address) % 16 != 0;
  }
  return arch::wave_any(skewed);
}

// The vectors between a move's edges, and who walks them.
struct Body {
  u64 start;
  u32 positions;
  Course course;
  bool has_edges;

  UNISONO_DEVICE bool is_own() const { return course.team.lane < course.team.lanes; }
};

// The vectors are aligned in the first destination, and keep `margin` bytes from either end.
UNISONO_DEVICE Body find_body(const Move& move, Team team, u64 margin, bool may_spare_wave) {
  const u64 destination = move.addresses[move.sources];
  u64 start = (0 - destination) % 16 + margin;
  const u64 positions = move.bytes > start + margin ? (move.bytes - start - margin) / 16 : 0;
  if (positions == 0) start = 0;
  // The edges would take as long again as the rest of a short move, so a large team spares them a wave.
  const bool has_edges = 16 * positions != move.bytes;
  const bool divides = has_edges && may_spare_wave && team.lanes >= 4 * arch::kWave;
  const Team walkers{team.lane, divides ? team.lanes - arch::kWave : team.lanes};
  return {start, u32(positions), {walkers, u32(destination + start) % kCacheLine / 16}, has_edges};
}

UNISONO_DEVICE void finish_move(const Move& move, const Summation& sum, Team team, const Body& body) {
  if (body.has_edges && team.lane + kMostEdgeBytes >= team.lanes)
    move_edges(move, sum, team, body.start, body.start + 16ull * body.positions);
}

// A move with no flags in it, at any alignment.
UNISONO_DEVICE_OUTLINED void move_plain(Move move, Summation sum, Team team) {
  const u64 destination = move.addresses[move.sources];
  if (move.sources == 1 && move.destinations == 1 && destination == move.addresses[0]) return;
  const bool skewed = is_skewed(move, destination, team);
  // Skewed loads reach into the vectors on either side, which must still be part of the move.
  const Body body = find_body(move, team, skewed ? 16 : 0, move.bytes < kShortMoveBytes);
  if (body.is_own() && skewed) {
    walk_any_width(SkewedWalk{body.start, body.positions}, move, sum, body.course);
  } else if (body.is_own()) {
    walk_any_width(AlignedWalk<true>{body.start, body.positions}, move, sum, body.course);
  }
  finish_move(move, sum, team, body);
}

}  // namespace unisono
