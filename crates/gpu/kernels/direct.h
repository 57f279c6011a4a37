// The short cut for a single call on peers' own buffers: greet, move, part.
//
// The host has turned the plan into one step, or into copies of equal length. It speaks the same protocol as
// the interpreter, so anything unusual before the move is simply left to that.
#pragma once

#include "move.h"

namespace unisono {

// Lane `i` of the first wave finds operand `i`, and the lanes after those each mind a peer.
constexpr u32 kFirstPeerLane = 2 * kPacketRanks;
constexpr u32 kTurnsBeforeHandingOver = 256;

// Gives false, in every thread, if nothing has been moved and the interpreter must take the call.
UNISONO_DEVICE bool run_direct(const Context& context, const Direct& call) {
  static UNISONO_SHARED u64 addresses[kFirstPeerLane];
  static UNISONO_SHARED bool is_ragged;
  const u32 thread = arch::thread_index(), channel = arch::block_index();
  const u32 operands = call.sources + call.destinations;

  // Everything that can be is worked out while the previous kernel is still running.
  const u64 begin = channel * call.span;
  const u64 bytes = begin >= call.bytes ? 0 : call.bytes - begin < call.span ? call.bytes - begin : call.span;
  const u32 step = thread >> call.team_shift;
  const Team team{thread - (step << call.team_shift), 1u << call.team_shift};
  const Move move{addresses + step * operands, nullptr, call.sources, call.destinations, bytes};
  const Summation sum{call.identity, call.dtype, call.element_bytes, call.scale};

  const bool finds = thread < call.steps * operands;
  const u32 peer = finds ? call.owners[thread] : thread - kFirstPeerLane;
  const bool hears = peer < context.ranks && peer != context.rank, minds = hears && !finds;
  const bool is_source = finds && call.reads >> thread & 1;
  const u64 offset = finds ? call.offsets[thread] + begin : 0;
  const Told told = minds ? call.told[peer] : Told{};
  const u64 words[] = {call.signature[0], call.signature[1], told.input, told.output, 0};
  arch::await_previous_kernel_after(offset ^ told.arena ^ told.input ^ words[0] ^ bytes ^ sum.identity);

  u64 round = 0;
  bool unusual = false;
  if (thread < arch::kWave) {
    round = arch::load<u64>(round_address(context, channel));
    trace_block(context, kMarkItem, channel, round, call.signature);
    unusual = has_failed(context);
    if (minds && !unusual)
      greet(told.arena + greeting_offset(context, channel, round, context.rank), round, words);
    u64 address = offset;
    if (hears) {
      u64 heard[4];
      const u64 greeting = context.arena + greeting_offset(context, channel, round, peer);
      u32 turns = 0;
      while (read_greeting(greeting, round, heard) != 0b1111 && ++turns < kTurnsBeforeHandingOver)
        arch::pause();
      unusual |= turns == kTurnsBeforeHandingOver || heard[0] != words[0] || heard[1] != words[1] ||
                 heard[2] == kOutOfReach || must_scrub(round);
      address += is_source ? heard[2] : heard[3];
    }
    if (finds) addresses[thread] = address;
    const bool ragged = arch::wave_any(finds && (address | bytes) % 16 != 0);
    if (thread == 0) is_ragged = ragged;
  }
  if (arch::block_any(unusual)) return false;
  arch::admit_next_kernel();
  trace_block(context, kMarkPhase, channel);

  if (step < call.steps) {
    if (is_ragged) {
      move_plain(move, sum, team);
    } else {
      walk_any_width(AlignedWalk<false>{0, u32(bytes / 16)}, move, sum, team);
    }
  }
  arch::sync_block();
  trace_block(context, kMarkWait, channel);

  if (minds && call.signals >> peer & 1) signal(context, told.arena, channel, round, 0, call.publishes);
  if (minds && call.waits >> peer & 1) await_signal(context, peer, channel, round, 0, call.signature);
  if (thread == 0) arch::store<u64>(round_address(context, channel), round + 1);
  return true;
}

}  // namespace unisono
