// Reduces regular tiles in which narrow floats meet partial results. A row holds four accumulators.
#pragma once

#include "data/rows.h"

namespace unisono {

// Reduces every `waves`th tile from `tile` up to `end`, and gives the one after those.
template <class Job>
UNISONO_DEVICE_OUTLINED u32 reduce_widened_tiles(const Job* job, const Move* shared_move, u32 tile, u32 end,
                                                 u32 waves) {
  arch::assume_shared(job);
  arch::assume_shared(shared_move);
  const Move move = *shared_move;
  const Endpoint* endpoints = job->endpoints + move.first_endpoint;
  const Arithmetic& wide = job->arithmetics[1];
  const Format format = Format(job->arithmetics[0].format);
  const u32 depth = 1u << move.depth_shift, positions = move.bytes >> move.row_shift;
  const bool are_halves = move.row_shift == 3;
  UNISONO_NO_UNROLL
  for (; tile < end; tile += waves) {
    const u32 first = tile * depth * arch::kWave + arch::thread_index() % arch::kWave;
    Rows rows;
    u32 narrow_rows = 0;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const u32 source = source_in(row, move.depth_shift),
                position = first + (row & (depth - 1)) * arch::kWave;
      const Endpoint from = endpoints[source];
      const bool is_active = (source < move.sources) & (position < positions),
                 is_narrow = is_active & !from.is_partial;
      const u64 address = from.address + (position << (from.is_partial ? 4 : move.row_shift));
      fill_row(rows.row[row], wide.identity);
      arch::load_if<false>(is_active & from.is_partial, address, rows.row[row]);
      if (is_narrow) rows.row[row][0] = arch::load<u32>(address);
      if (is_narrow & are_halves) rows.row[row][1] = arch::load<u32>(address + 4);
      narrow_rows |= u32(is_narrow) << row;
    }
    with_narrow_codec(format, [&](auto codec) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        if (narrow_rows >> row & 1) widen_row<decltype(codec)>(rows.row[row]);
      }
    });

    const SumHooks hooks{wide, wide.weighs != 0,
                         move.leaves_partials ? Finish::kNothing : Finish(wide.finish)};
    if (wide.flip != 0) flip_rows<kRows>(rows.row, wide);
    fold_format<Float32, kRows / 2>(rows.row, depth, Fold(wide.fold), hooks);
    if (wide.flip != 0) flip_rows<kRows / 2>(rows.row, wide);

    if (!move.leaves_partials) {
      with_narrow_codec(format, [&](auto codec) {
        UNISONO_UNROLL
        for (u32 row = 0; row < kRows / 2; row++) narrow_row<decltype(codec)>(rows.row[row]);
      });
    }
    each_destination(move, endpoints, [&](const Endpoint& to) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows / 2; row++) {
        const u32 position = first + row * arch::kWave;
        const bool is_active = (row < depth) & (position < positions),
                   is_narrow = is_active & !move.leaves_partials;
        const u64 address = to.address + (position << (move.leaves_partials ? 4 : move.row_shift));
        arch::store_if<false>(is_active & move.leaves_partials, address, rows.get(row));
        if (is_narrow & are_halves) arch::store<u64>(address, rows.row[row][0] | u64(rows.row[row][1]) << 32);
        if (is_narrow & !are_halves) arch::store<u32>(address, rows.row[row][0]);
      }
    });
  }
  return tile;
}

}  // namespace unisono
