// The waves of a team that move a channel's data, and what its control wave hands them.
//
// They run little but the data loop, and the control wave never does. So neither's registers are spilled for
// the other, and the control wave can listen to peers while data moves.
#pragma once

#include "data/loop.h"
#ifdef UNISONO_MULTICAST
#include "collectives/multicast.h"
#endif

namespace unisono {

// A team's shared memory, and the data loop's job.
struct Scratch {
  static constexpr bool kReduces = true;
  static constexpr Frame kFrame = Frame::kLine;
  Endpoint endpoints[kMostOperands + kRows];
  Move moves[kMostSteps];
  // That of the elements, and that of their accumulators.
  Arithmetic arithmetics[2];
  // By place.
  u64 inputs[kMostPlaces], outputs[kMostPlaces], weights[kMostPlaces];
  const Context* context;
  Signature signature;
  u64 round;
  // The moves to run, or 0 at the end of the launch.
  u32 count;
  // The arena in which the first move begins, if a switch can take it.
  u64 multicast_arena;

  UNISONO_DEVICE u64 flag(const Endpoint&) const { return round + 1; }
  UNISONO_DEVICE Signature call() const { return signature; }
};

// For the control wave.
UNISONO_DEVICE void start_movers(Scratch& scratch, u32 count) {
  if (team_thread() == 0) scratch.count = count;
  team_any(false);
}

// Gives false if they have failed, or the caller has.
UNISONO_DEVICE bool await_movers(bool is_fine) { return !team_any(!is_fine); }

UNISONO_DEVICE void run_movers(const Scratch& scratch, u32 wave) {
  UNISONO_NO_UNROLL
  for (;;) {
    team_any(false);
    const u32 count = scratch.count;
    if (count == 0) return;
    bool is_done = false;
#ifdef UNISONO_MULTICAST
    is_done = scratch.multicast_arena != 0 &&
              run_in_switch(*scratch.context, *scratch.arithmetics,
                            scratch.endpoints[0].address - scratch.multicast_arena, scratch.moves[0].bytes);
#endif
    team_any(!is_done && !run_moves(scratch, count, wave));
  }
}

}  // namespace unisono
