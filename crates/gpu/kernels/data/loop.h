// The data loop: reads some sources, reduces them or copies the only one, and writes some destinations. It
// serves every type and operator, partial results, flagged data and any alignment.
//
// A wave spends longer on its instructions than on waiting for memory. So regular tiles have loops of their
// own. They are inlined, since an outlined function sets up a descriptor for every access to memory.
#pragma once

#include "data/irregular.h"
#include "data/regular.h"
#include "data/widened.h"
#include "launch/team.h"

namespace unisono {

template <u32 kMostRows>
UNISONO_DEVICE void store_tile(const RegularTile& tile, const Rows& rows, const Endpoint& to) {
  to.streams ? tile.store<true, kMostRows>(rows, to.address) : tile.store<false, kMostRows>(rows, to.address);
}

// Copies every `waves`th tile from `tile` up to `end`, and gives the one after those.
UNISONO_DEVICE u32 copy_tiles(const Move& move, const Endpoint* endpoints, u32 tile, u32 end, u32 waves) {
  const Endpoint from = endpoints[0];
  Rows rows;
  UNISONO_NO_UNROLL
  for (; tile < end; tile += waves) {
    const RegularTile own(move, tile, 3);
    from.streams ? own.load<true>(rows, &from) : own.load<false>(rows, &from);
    each_destination(move, endpoints, [&](const Endpoint& to) {
      if (to.address != from.address) store_tile<kRows>(own, rows, to);
    });
  }
  return tile;
}

// The same for endpoints that differ in their alignment by whole words. A lane takes every `kWave`th word.
UNISONO_DEVICE_OUTLINED u32 copy_tiles_in_words(const Move* shared_move, const Endpoint* endpoints, u32 tile,
                                                u32 end, u32 waves) {
  constexpr u32 kWords = 4 * kRows, kPace = 4 * arch::kWave;
  arch::assume_shared(shared_move);
  arch::assume_shared(endpoints);
  const Move move = *shared_move;
  UNISONO_NO_UNROLL
  for (; tile < end; tile += waves) {
    const i32 offset = tile * kWords * kPace + 4 * (arch::thread_index() % arch::kWave) - move.lead;
    u32 words[kWords] = {};
    const auto each_word = [&](u64 start, auto access) {
      UNISONO_UNROLL
      for (u32 i = 0; i < kWords; i++) {
        if (offset + i * kPace < move.bytes) access(start + offset + i * kPace, words[i]);
      }
    };
    each_word(endpoints[0].address, [](u64 address, u32& word) { word = arch::load<u32>(address); });
    UNISONO_NO_UNROLL
    for (u32 i = 1; i <= move.destinations; i++) {
      if (endpoints[i].address != endpoints[0].address)
        each_word(endpoints[i].address, [](u64 address, u32 word) { arch::store<u32>(address, word); });
    }
  }
  return tile;
}

// The same for a reduction.
UNISONO_DEVICE u32 reduce_tiles(const Move& move, const Endpoint* endpoints, const Arithmetic arithmetic,
                                u32 tile, u32 end, u32 waves) {
  const Finish finish = move.leaves_partials ? Finish::kNothing : Finish(arithmetic.finish);
  Rows rows;
  UNISONO_NO_UNROLL
  for (; tile < end; tile += waves) {
    const RegularTile own(move, tile, move.depth_shift);
    // The rows of missing sources.
    if (UNISONO_UNLIKELY(move.sources << move.depth_shift != kRows)) {
      UNISONO_UNROLL
      for (u32 row = 1; row < kRows; row++) fill_row(rows.row[row], arithmetic.identity);
    }
    if (move.depth_shift == 2) {
      own.at_depth(2).load<false>(rows, endpoints);
    } else if (move.depth_shift == 1) {
      own.at_depth(1).load<false>(rows, endpoints);
    } else {
      own.at_depth(0).load<false>(rows, endpoints);
    }
    fold_rows<kRows / 2>(rows.row, 1u << move.depth_shift, {arithmetic, arithmetic.weighs != 0, finish});
    each_destination(move, endpoints, [&](const Endpoint& to) { store_tile<kRows / 2>(own, rows, to); });
  }
  return tile;
}

// Runs `count` moves of a job in shared memory. So many `waves`, of which this is the `wave`th, take the
// tiles of all moves in turn. Gives false, in some threads, on abort.
template <class Job>
UNISONO_DEVICE_LOOP bool run_moves(const Job& job, u32 first, u32 count, u32 wave, u32 waves) {
  u32 tile = wave;
  UNISONO_NO_UNROLL
  for (const Move* next = job.moves + first; next < job.moves + first + count; tile -= next++->tiles) {
    UNISONO_NO_UNROLL
    while (tile < next->tiles) {
      const Move move = *next;
      const Endpoint* endpoints = job.endpoints + move.first_endpoint;
      const u32 end = move.tiles - move.has_tail;
      if (UNISONO_UNLIKELY(!move.is_regular || tile < move.has_head || tile >= end)) {
        if (!move_irregular(&job, next, tile)) return false;
        tile += waves;
        continue;
      }
      if constexpr (Job::kReduces) {
        if (UNISONO_UNLIKELY(move.reduces && job.arithmetics->weighs))
          weigh_rows(endpoints, move.sources, move.depth_shift, job.weights, unit_weight(*job.arithmetics));
        if (move.reduces)
          tile = UNISONO_UNLIKELY(move.widens)
                     ? reduce_widened_tiles(&job, next, tile, end, waves)
                     : reduce_tiles(move, endpoints, *job.arithmetics, tile, end, waves);
      }
      if (!Job::kReduces || !move.reduces)
        tile = UNISONO_UNLIKELY(move.is_ragged) ? copy_tiles_in_words(next, endpoints, tile, end, waves)
                                                : copy_tiles(move, endpoints, tile, end, waves);
    }
  }
  return true;
}

}  // namespace unisono
