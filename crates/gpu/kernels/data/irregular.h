// Moves any tile: one whose rows are ragged, skewed or flagged, or are too few for the sources.
#pragma once

#include "data/ragged.h"
#include "data/rows.h"

namespace unisono {

// Half a row at a time, which halves the code.
UNISONO_DEVICE void reduce_rows(Rows& rows, u32 depth_shift, const Arithmetic* arithmetic, bool weighs,
                                bool finishes) {
  UNISONO_NO_UNROLL
  for (u32 turn = 0; turn < 2; turn++) {
    u32 half[kRows][2];
    UNISONO_UNROLL
    for (u32 i = 0; i < 2 * kRows; i++) half[i / 2][i % 2] = rows.row[i / 2][i % 2];
    fold_rows<kRows / 2>(half, 1u << depth_shift,
                         {*arithmetic, weighs, finishes ? Finish(arithmetic->finish) : Finish::kNothing});
    UNISONO_UNROLL
    for (u32 i = 0; i < 2 * kRows; i++) {
      rows.row[i / 2][i % 2] = rows.row[i / 2][2 + i % 2];
      rows.row[i / 2][2 + i % 2] = half[i / 2][i % 2];
    }
  }
}

template <class Job>
class IrregularTile {
 public:
  UNISONO_DEVICE IrregularTile(const Job& job, const Move& move, u32 tile, Rows& rows)
      : job_(job),
        move_(move),
        endpoints_(job.endpoints + move.first_endpoint),
        position_((tile << depth_shift()) * arch::kWave + arch::thread_index() % arch::kWave),
        rows_(rows) {}

  // Loads the sources from `first` on, as accumulators if the move widens, or else takes the results of
  // `held` earlier `batches`. Gives false on abort.
  UNISONO_DEVICE bool load_batch(bool loads, u32 first, const Vector* batches, u32 held) {
    const u32 count = loads ? move_.sources - first : held;
    if (loads && !load(endpoints_ + first, count)) return false;
    if constexpr (Job::kReduces) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        if (source(row) >= count) {
          fill_row(rows_.row[row], job_.arithmetics[move_.widens].identity);
        } else if (!loads) {
          rows_.set(row, batches[source(row)]);
        } else if (move_.widens && !endpoints_[first + source(row)].is_partial) {
          rows_.set(row, widen(rows_.row[row][0], rows_.row[row][1], Format(job_.arithmetics[0].format)));
        }
      }
    }
    return true;
  }

  UNISONO_DEVICE void store_results() {
    if constexpr (Job::kReduces) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows / 2; row++) {
        if (move_.widens && !move_.leaves_partials && row >> depth_shift() == 0)
          fill_row(rows_.row[row], narrow(rows_.get(row), Format(job_.arithmetics[0].format)));
      }
    }
    store();
  }

 private:
  // Where a row lies in a buffer.
  struct Extent {
    u32 offset, bytes;
  };

  UNISONO_DEVICE u32 depth_shift() const { return Job::kReduces ? move_.depth_shift : 3; }
  UNISONO_DEVICE u32 source(u32 row) const { return source_in(row, depth_shift()); }
  UNISONO_DEVICE u32 position(u32 row) const {
    return position_ + (row & ((1u << depth_shift()) - 1)) * arch::kWave;
  }
  UNISONO_DEVICE bool is_framed(u32 row) const {
    return framed_before<Job::kFrame>(position(row)) < move_.bytes;
  }

  UNISONO_DEVICE Extent extent(u32 row, bool is_partial) const {
    const bool has_lines = Job::kFrame == Frame::kLine && move_.is_flagged;
    const u32 at = position(row), unit = 1u << move_.row_shift;
    const i32 start = i32((has_lines ? at - at / kLineLanes : at) * unit) - move_.lead;
    const i32 begin = start < 0 ? 0 : start,
              end = start + i32(unit) < i32(move_.bytes) ? start + unit : move_.bytes;
    const u32 bytes = end < begin || (has_lines && holds_line_flag()) ? 0 : end - begin;
    const u32 widening = Job::kReduces && is_partial ? 4 - move_.row_shift : 0;
    return {u32(begin) << widening, bytes << widening};
  }

  UNISONO_DEVICE bool load(const Endpoint* sources, u32 count) {
    auto from = [&](u32 row) -> const Endpoint& { return sources[source(row) < count ? source(row) : 0]; };
    auto each_plain_row = [&](auto load) {
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        const Endpoint own = from(row);
        const Extent at = extent(row, own.is_partial);
        load(rows_.row[row], own.address + at.offset, source(row) < count && !own.is_flagged ? at.bytes : 0);
      }
    };
    each_plain_row([](u32(&row)[4], u64 address, u32 bytes) { begin_ragged_load(row, address, bytes); });
    if (move_.is_flagged) {
      u32 awaited = 0;
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++)
        awaited |= u32((source(row) < count) & from(row).is_flagged & is_framed(row)) << row;
      auto address = [&](u32 row) { return from(row).address + 16 * position(row); };
      if (!await_frames(job_, rows_, sources, count, depth_shift(), awaited, address)) return false;
    }
    if (move_.is_ragged || move_.lead % 4 != 0)
      each_plain_row([](u32(&row)[4], u64 address, u32 bytes) { end_ragged_load(row, address, bytes); });
    return true;
  }

  UNISONO_DEVICE void store() const {
    UNISONO_NO_UNROLL
    for (u32 i = move_.sources; i < move_.sources + move_.destinations; i++) {
      const Endpoint to = endpoints_[i];
      if (!move_.reduces && to.address == endpoints_[0].address) continue;
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        if (row >> depth_shift() != 0) break;
        const Vector data = rows_.get(row);
        const Extent at = extent(row, to.is_partial);
        if (to.is_flagged) {
          arch::sync_wave();
          store_frame<Job::kFrame>(to.address + 16 * position(row), data, job_.flag(to), is_framed(row));
        } else if (at.bytes == 16 && (to.address + at.offset) % 16 == 0) {
          arch::store<Vector>(to.address + at.offset, data);
        } else if (at.bytes > 0) {
          store_ragged(to.address + at.offset, at.bytes, data.word[0], data.word[1], data.word[2],
                       data.word[3]);
        }
      }
    }
  }

  const Job& job_;
  const Move move_;
  const Endpoint* endpoints_;
  const u32 position_;
  Rows& rows_;
};

// More sources than rows are reduced eight at a time, and then the results of those. A ninth batch is added
// to the result of the first eight. Gives false on abort.
static_assert(kMostNear <= kRows * (kRows + 1));
template <class Job>
UNISONO_DEVICE_OUTLINED bool move_irregular(const Job* job, const Move* shared_move, u32 number) {
  arch::assume_shared(job);
  arch::assume_shared(shared_move);
  const Move move = *shared_move;
  Rows rows;
  IrregularTile<Job> tile(*job, move, number, rows);
  Vector batches[kRows];
  UNISONO_NO_UNROLL
  for (u32 first = 0, held = 0;;) {
    const bool loads = first < move.sources && held < kRows;
    if (!tile.load_batch(loads, first, batches, held)) return false;
    if (!Job::kReduces || !move.reduces) break;
    if constexpr (Job::kReduces) {
      const Arithmetic* arithmetic = job->arithmetics + move.widens;
      const bool is_last = move.sources <= kRows || first >= move.sources,
                 weighs = loads && arithmetic->weighs;
      if (weighs)
        weigh_rows(job->endpoints + move.first_endpoint + first, move.sources - first, move.depth_shift,
                   job->weights, unit_weight(*arithmetic));
      reduce_rows(rows, move.depth_shift, arithmetic, weighs, is_last && !move.leaves_partials);
      if (is_last) break;
      first += loads ? kRows : 0;
      held = loads ? held + 1 : 1;
      batches[held - 1] = rows.get(0);
    }
  }
  tile.store_results();
  return true;
}

}  // namespace unisono
