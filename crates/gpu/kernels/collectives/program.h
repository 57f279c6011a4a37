// Walks a program's phases, and works out the addresses of their steps.
#pragma once

#include "collectives/movers.h"

namespace unisono {

// One run of a phase.
struct Cursor {
  // Null if there is none.
  const Phase* phase;
  // The round of the slice, the phases that it has run, and how many of those were this one.
  u32 number, index, repeat;
  // Which of the channel's two staging areas the round uses.
  u32 area;

  UNISONO_DEVICE const Step* steps() const { return reinterpret_cast<const Step*>(phase + 1); }
  UNISONO_DEVICE const Operand* operands() const {
    return reinterpret_cast<const Operand*>(steps() + phase->steps);
  }
  UNISONO_DEVICE bool is_piece() const { return Ending(phase->ending) == Ending::kPiece; }
  UNISONO_DEVICE bool ends_round() const {
    return Ending(phase->ending) == Ending::kRound && repeat + 1 == phase->repeats;
  }

  UNISONO_DEVICE u32 advanced(u32 first, u32 advance, u32 modulus) const {
    return UNISONO_UNLIKELY(repeat > 0) ? (first + advance * repeat) % modulus : first;
  }
};

// Fetches the phase that begins `length` words after the last one, or with 0 the first. A whole wave calls
// it.
UNISONO_DEVICE_OUTLINED void fetch_phase(u64* room, u32* last_word, u32 length, u64 program) {
  const u32 word = length == 0 ? 0 : *last_word + length;
  arch::sync_wave();
  if (lane_in_wave() == 0) *last_word = word;
  UNISONO_NO_UNROLL
  for (u32 i = lane_in_wave(); i < kPhaseWords; i += arch::kWave)
    room[i] = arch::load<u64>(program + 8 * (word + i));
  arch::sync_wave();
}

// A program's phases in turn. A whole wave walks them.
struct Phases {
  const Collectives& work;
  u64* words;
  const Program& program;
  const Team& team;

  UNISONO_DEVICE Cursor begin(u32 number, u32 area) const {
    return {after(nullptr, true), number, 0, 0, area};
  }

  // The phase of `at` stays readable, but no earlier one.
  UNISONO_DEVICE Cursor next(const Cursor& at) const {
    if (at.repeat + 1 < at.phase->repeats) return {at.phase, at.number, at.index + 1, at.repeat + 1, at.area};
    const bool restarts = Ending(at.phase->ending) == Ending::kRound;
    if (restarts && at.number + 1 == program.rounds) return {};
    return {after(at.phase, restarts), at.number + restarts, restarts ? 0 : at.index + !at.is_piece(), 0,
            at.area ^ restarts};
  }

  UNISONO_DEVICE const Phase* after(const Phase* phase, bool restarts) const {
    const u64* start = reinterpret_cast<const u64*>(phase);
    const u32 length = restarts ? 0 : sizeof(Phase) / 8 + phase->steps + phase->operands;
    if (!UNISONO_UNLIKELY(work.long_program != 0))
      return reinterpret_cast<const Phase*>(restarts ? words + program.phases : start + length);

    u64* room = words + kFetchedPhases + 2 * team.number * kPhaseWords;
    room += room == start ? kPhaseWords : 0;
    fetch_phase(room, &team.scratch.fetched_word, length, work.long_program);
    return reinterpret_cast<const Phase*>(room);
  }
};

// Where a round's chunk begins in each part, and its greatest length.
struct Chunk {
  u64 offset;
  u32 bytes;
};

UNISONO_DEVICE Chunk chunk_of(const Program& program, u32 slice, u32 number) {
  const u64 within = u64(number) * program.chunk, left = program.span - within;
  return {slice * program.span + within, left < program.chunk ? u32(left) : program.chunk};
}

// Phases take the two ends of the scratch in turn, so that one is prepared while the one before it runs.
UNISONO_DEVICE bool fit_together(const Phase& one, const Phase& other) {
  return one.operands + kRows + other.operands <= kMostOperands;
}

// Turns phases of one slice into moves. A whole wave runs it.
struct Resolver {
  const Collectives& work;
  const u64* arenas;
  const Item& item;
  const Program& program;
  Scratch& scratch;
  u32 slice, channel;

  // Gives the number of the first move.
  UNISONO_DEVICE u32 prepare(const Cursor& at, bool at_far_end) const {
    const u32 steps = at.phase->steps, operands = at.phase->operands;
    const u32 first_move = at_far_end ? kMostSteps - steps : 0;
    const u32 first_endpoint = at_far_end ? kMostOperands - operands : 0;
    const Chunk chunk = chunk_of(program, slice, at.number);
    bool is_ragged = false;
    UNISONO_NO_UNROLL
    for (u32 i = lane_in_wave(); i < operands; i += arch::kWave) {
      const Endpoint endpoint = resolve(at, at.operands()[i], chunk.offset);
      scratch.endpoints[first_endpoint + i] = endpoint;
      is_ragged |= endpoint.address % 16 != 0;
    }
    arch::sync_wave();
    is_ragged = arch::wave_any(is_ragged);
    UNISONO_NO_UNROLL
    for (u32 i = lane_in_wave(); i < steps; i += arch::kWave) {
      const Step step = at.steps()[i];
      const u64 start = at.advanced(step.part, step.advance, program.parts) * program.stride;
      const u64 end = start + program.stride < program.total ? start + program.stride : program.total;
      const u64 left = start + chunk.offset < end ? end - start - chunk.offset : 0;
      Move move{left < chunk.bytes ? u32(left) : chunk.bytes, 0, u8(first_endpoint + step.first_operand),
                step.sources, step.destinations};
      move.is_flagged = program.has_lines;
      move.is_ragged = is_ragged;
      move.reduces = (step.kind & kReduces) != 0 && item.reduces;
      move.widens = move.reduces & item.widens & (((step.kind & kHasPartials) != 0) | (step.sources > kRows));
      lay_out<Frame::kLine>(move, scratch.endpoints, scratch.arithmetics);
      scratch.moves[first_move + i] = move;
    }
    return first_move;
  }

  // Lanes have operands of every kind, so it chooses values and does not branch.
  UNISONO_DEVICE Endpoint resolve(const Cursor& at, Operand operand, u64 offset) const {
    const Space space = Space(operand.space);
    const bool is_buffer = space <= Space::kOutput, has_lines = program.has_lines;
    const u32 area_bytes = has_lines ? work.area_bytes[1] : work.area_bytes[0];
    const u64* bases = space == Space::kInput ? scratch.inputs : is_buffer ? scratch.outputs : arenas;
    const u64 in_buffer =
        offset + at.advanced(operand.index, operand.advance, program.parts) * program.stride;
    const u32 in_area = (operand.index + operand.advance * at.repeat) * program.slot_bytes;
    const u32 area = (has_lines ? work.areas[1] : work.areas[0]) + (2 * channel + at.area) * area_bytes;
    u64 address = bases[operand.place] + (is_buffer ? in_buffer : area + in_area);
    if (UNISONO_UNLIKELY(space >= Space::kInbox)) {
      const u64 box = (2 * channel + at.area) * work.area_bytes[0];
      address = in_area + (space == Space::kInbox ? work.inbox + box : work.outbox + kOutboxAreas * box);
    }
    return {address,
            0,
            operand.sender,
            operand.is_partial != 0,
            space == Space::kSlot && has_lines,
            is_buffer && item.streams != 0};
  }
};

}  // namespace unisono
