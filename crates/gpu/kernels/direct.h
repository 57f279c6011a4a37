// The short cut for a single call on peers' own buffers: greet, move, part.
//
// The host has turned the plan into one step, or into copies of equal length. It speaks the same protocol as
// the interpreter, which takes the call if some peer's buffers are out of reach. All blocks learn that alike,
// so they can share each step as one team, with no regard to channels.
#pragma once

#include "move.h"

namespace unisono {

// Lane `i` of the first wave finds operand `i`, and the lanes after those each mind a peer.
constexpr u32 kFirstPeerLane = 2 * kPacketRanks;

// Gives false, in every thread, if nothing has been moved and the interpreter must take the call.
UNISONO_DEVICE bool run_direct(const Context& context, const Direct& call) {
  static UNISONO_SHARED u64 addresses[kFirstPeerLane];
  static UNISONO_SHARED bool is_ragged;
  static UNISONO_SHARED u64 shared_round;
  const u32 thread = arch::thread_index(), channel = arch::block_index();
  const u32 operands = call.sources + call.destinations;

  // Everything that can be is worked out while the previous kernel is still running.
  const u32 step = thread >> call.team_shift, lane = thread % arch::kWave;
  const u32 wave_in_team = (thread - (step << call.team_shift)) / arch::kWave;
  const Team team{(wave_in_team * arch::grid_size() + channel) * arch::kWave + lane, arch::grid_size()
                                                                                         << call.team_shift};
  const u64 tickets = UNISONO_FIELD(context.state, State, tickets) + step * (8 * kRoundSpacing);
  const Move move{addresses + step * operands, nullptr, call.sources, call.destinations, call.bytes};
  Body body{0, u32(call.bytes / 16), {team}, false};
  const Summation sum{call.identity, call.dtype, call.element_bytes, call.scale};

  const bool finds = thread < call.steps * operands;
  const u32 peer = finds ? call.owners[thread] : thread - kFirstPeerLane;
  const bool hears = peer < context.ranks && peer != context.rank, minds = hears && !finds;
  const bool is_source = finds && call.reads >> thread & 1;
  const u64 offset = finds ? call.offsets[thread] : 0;
  const Told told = minds ? call.told[peer] : Told{};
  const u64 words[] = {call.signature[0], call.signature[1], told.input, told.output, 0};
  arch::await_previous_kernel_after(offset ^ told.arena ^ told.input ^ words[0] ^ team.lane ^ sum.identity);

  bool unusual = false;
  if (thread < arch::kWave) {
    const u64 round = arch::load<u64>(round_address(context, channel));
    trace_block(context, kMarkItem, channel, round, call.signature);
    unusual = has_failed(context);
    if (minds && !unusual)
      greet(told.arena + greeting_offset(context, channel, round, context.rank), round, words);
    u64 address = offset;
    if (hears && !unusual) {
      u64 heard[4];
      unusual = !hear(context, channel, round, peer, call.signature, 4, heard) || heard[2] == kOutOfReach;
      address += is_source ? heard[2] : heard[3];
    }
    if (finds) addresses[thread] = address;
    const bool ragged = arch::wave_any(finds && (address % kCacheLine | call.bytes % 16) != 0);
    if (thread == 0) {
      is_ragged = ragged;
      shared_round = round;
    }
  }
  if (arch::block_any(unusual)) return false;
  arch::admit_next_kernel();
  trace_block(context, kMarkPhase, channel);

  if (step < call.steps) {
    if (is_ragged && is_skewed(move, move.addresses[0], team)) {
      move_plain(move, sum, team);
    } else {
      if (is_ragged) body = find_body(move, team, 0, true);
      body.course.tickets = tickets;
      if (body.is_own())
        walk_any_width(AlignedWalk<false>{body.start, body.positions}, move, sum, body.course);
      finish_move(move, sum, team, body);
    }
  }
  arch::sync_block();
  trace_block(context, kMarkWait, channel);

  const u64 round = shared_round;
  if (minds && call.signals >> peer & 1) signal(context, told.arena, channel, round, 0, call.publishes);
  if (minds && call.waits >> peer & 1) await_signal(context, peer, channel, round, 0, call.signature);
  if (must_scrub(round)) scrub(context, channel, round);
  if (thread == 0) arch::store<u64>(round_address(context, channel), round + 1);
  return true;
}

}  // namespace unisono
