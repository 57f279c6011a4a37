// The data loop: reads some sources, reduces them or copies the only one, and writes some destinations. It
// serves every type and operator, partial results, flagged data and any alignment.
#pragma once

#include "data/irregular.h"
#include "data/regular.h"
#include "launch/team.h"

namespace unisono {

constexpr u32 kTeamWaves = kTeamThreads / arch::kWave;

template <bool kFlagged, class Job>
UNISONO_DEVICE bool move_at_depth(const Job& job, const Move& move, const Endpoint* endpoints, u32 tile,
                                  bool has_second) {
  if constexpr (Job::kReduces) {
    if (move.depth_shift == 2)
      return move_regular<2, kFlagged, kTeamWaves>(job, move, endpoints, tile, has_second);
    if (move.depth_shift == 1)
      return move_regular<1, kFlagged, kTeamWaves>(job, move, endpoints, tile, has_second);
    if (move.depth_shift == 0)
      return move_regular<0, kFlagged, kTeamWaves>(job, move, endpoints, tile, has_second);
  }
  return move_regular<3, kFlagged, kTeamWaves>(job, move, endpoints, tile, has_second);
}

// Runs the first `count` moves of a job in shared memory. The team's waves take the tiles of all moves in turn.
// Gives false, in some threads, on abort. It is outlined, so that its caller's state takes none of its registers.
template <class Job>
UNISONO_DEVICE_OUTLINED bool run_moves(const Job* shared_job, u32 count) {
  arch::assume_shared(shared_job);
  const Job& job = *shared_job;
  u32 tile = team_thread() / arch::kWave;
  UNISONO_NO_UNROLL
  for (const Move* next = job.moves; next < job.moves + count; tile -= next++->tiles) {
    UNISONO_NO_UNROLL
    for (; tile < next->tiles; tile += kTeamWaves) {
      const Move move = *next;
      const Endpoint* own = job.endpoints + move.first_endpoint;
      const u32 regular_tiles =
          move.is_regular && !(move.has_head && tile == 0) ? move.tiles - move.has_tail : 0;
      if (tile >= regular_tiles) {
        if (!move_irregular(&job, next, tile)) return false;
      } else if (move.is_flagged) {
        if (!move_at_depth<true>(job, move, own, tile, false)) return false;
      } else {
        const bool has_second = !move.reduces && tile + kTeamWaves < regular_tiles;
        move_at_depth<false>(job, move, own, tile, has_second);
        tile += has_second * kTeamWaves;
      }
    }
  }
  return true;
}

}  // namespace unisono
