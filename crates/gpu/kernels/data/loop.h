// The data loop: reads some sources, reduces them or copies the only one, and writes some destinations. It
// serves every type and operator, partial results, flagged data and any alignment.
//
// A multiprocessor fetches instructions more slowly than it moves data, so what a usual tile runs is kept
// short, and the rest is outlined.
#pragma once

#include "data/irregular.h"
#include "data/regular.h"
#include "launch/team.h"

namespace unisono {

constexpr u32 kTeamWaves = kTeamThreads / arch::kWave;

// A plain copy has the registers for two tiles, and keeps the loads of both in flight.
template <Frame kFrame>
UNISONO_DEVICE void copy_tiles(const Move& move, const Endpoint* endpoints, u32 tile, bool has_second) {
  const RegularTile<kFrame, false> tiles[] = {{move, endpoints, tile, 3},
                                              {move, endpoints, tile + kTeamWaves, 3}};
  Rows rows[2];
  const auto each_tile = [&](auto work) {
    work(tiles[0], rows[0]);
    if (has_second) work(tiles[1], rows[1]);
  };
  if (endpoints[0].streams) {
    each_tile([](const auto& own, Rows& data) { own.template load<true>(data, 0); });
  } else {
    each_tile([](const auto& own, Rows& data) { own.load(data, 0); });
  }
  UNISONO_NO_UNROLL
  for (u32 i = 1; i <= move.destinations; i++) {
    const Endpoint to = endpoints[i];
    if (to.address == endpoints[0].address) continue;
    if (to.streams) {
      each_tile([&](const auto& own, Rows& data) { own.template store_plain<true>(data, to.address); });
    } else {
      each_tile([&](const auto& own, Rows& data) { own.store_plain(data, to.address); });
    }
  }
}

// Any other tile. More sources than rows are reduced eight at a time, and then the results of those. Gives
// false on abort.
template <class Job>
UNISONO_DEVICE bool move_tile(const Job& job, const Move* shared_move, const Move& move, u32 tile,
                              bool is_regular) {
  using Plain = RegularTile<Job::kFrame, false>;
  using Flagged = RegularTile<Job::kFrame, true>;
  const Endpoint* endpoints = job.endpoints + move.first_endpoint;
  const u32 shift = Job::kReduces ? move.depth_shift : 3;
  Rows rows;
  Vector batches[kRows];
  UNISONO_NO_UNROLL
  for (u32 first = 0;; first += kRows) {
    Arithmetic arithmetic{};
    if constexpr (Job::kReduces) arithmetic = job.arithmetics[move.widens];
    if (UNISONO_UNLIKELY(!is_regular)) {
      const Loaded loaded = load_irregular(&job, shared_move, tile, first, batches);
      if (!loaded.has_come) return false;
      rows = loaded.rows;
    } else if (!Job::kReduces || UNISONO_UNLIKELY(move.is_flagged)) {
      Flagged(move, endpoints, tile, shift).load(rows, arithmetic.identity);
      if (!Flagged(move, endpoints, tile, shift).await(job, rows)) return false;
    } else if (shift == 2) {
      Plain(move, endpoints, tile, 2).load(rows, arithmetic.identity);
    } else if (shift == 1) {
      Plain(move, endpoints, tile, 1).load(rows, arithmetic.identity);
    } else {
      Plain(move, endpoints, tile, 0).load(rows, arithmetic.identity);
    }
    if (!Job::kReduces || !move.reduces) break;
    if constexpr (Job::kReduces) {
      const bool loads = first < move.sources, is_last = move.sources <= kRows || !loads,
                 weighs = loads & arithmetic.weighs;
      if (UNISONO_UNLIKELY(weighs))
        weigh_rows(endpoints + first, move.sources - first, shift, job.weights, unit_weight(arithmetic));
      const Finish finish = is_last && !move.leaves_partials ? Finish(arithmetic.finish) : Finish::kNothing;
      fold_rows<kRows / 2>(rows.row, 1u << shift, {arithmetic, weighs, finish});
      if (!UNISONO_UNLIKELY(!is_last)) break;
      batches[first / kRows] = rows.get(0);
    }
  }
  if (UNISONO_UNLIKELY(!is_regular)) {
    store_irregular(&job, shared_move, tile, rows);
  } else if (!Job::kReduces || UNISONO_UNLIKELY(move.is_flagged)) {
    Flagged(move, endpoints, tile, shift).store(job, rows);
  } else {
    Plain(move, endpoints, tile, shift < 2 ? shift : 2).store(job, rows);
  }
  return true;
}

// Runs the first `count` moves of a job in shared memory. The team's waves take the tiles of all moves in
// turn. Gives false, in some threads, on abort. It is outlined, so that its caller's state takes none of its
// registers.
template <class Job>
UNISONO_DEVICE_OUTLINED bool run_moves(const Job* shared_job, u32 count) {
  arch::assume_shared(shared_job);
  const Job& job = *shared_job;
  u32 tile = team_thread() / arch::kWave;
  UNISONO_NO_UNROLL
  for (u32 index = 0; index < count; index++) {
    const Move move = job.moves[index];
    UNISONO_NO_UNROLL
    for (; tile < move.tiles; tile += kTeamWaves) {
      const u32 regular_end = move.tiles - move.has_tail;
      const bool is_regular = move.is_regular & (tile >= move.has_head) & (tile < regular_end);
      if (is_regular & !move.reduces & !move.is_flagged) {
        const bool has_second = tile + kTeamWaves < regular_end;
        copy_tiles<Job::kFrame>(move, job.endpoints + move.first_endpoint, tile, has_second);
        tile += has_second * kTeamWaves;
      } else if (!move_tile(job, job.moves + index, move, tile, is_regular)) {
        return false;
      }
    }
    tile -= move.tiles;
  }
  return true;
}

}  // namespace unisono
