// Moves any tile: one whose rows are ragged or skewed, are widened as they load, or are too few for the
// sources.
#pragma once

#include "data/ragged.h"
#include "data/rows.h"

namespace unisono {

template <class Job>
class IrregularTile {
 public:
  UNISONO_DEVICE IrregularTile(const Job& job, const Move& move, u32 tile)
      : job_(job),
        move_(move),
        endpoints_(job.endpoints + move.first_endpoint),
        position_((tile << depth_shift()) * arch::kWave + arch::thread_index() % arch::kWave) {}

  // Gives false on abort.
  UNISONO_DEVICE bool run() {
    if constexpr (Job::kReduces) {
      if (!load_and_reduce()) return false;
    } else if (!load(endpoints_, 1)) {
      return false;
    }
    store();
    return true;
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

  // More sources than rows are reduced eight at a time, and then the results of those.
  UNISONO_DEVICE bool load_and_reduce() {
    const Format format = Format(job_.arithmetic().format);
    const Arithmetic* arithmetic = job_.arithmetics + move_.widens;
    const bool leaves_partials = endpoints_[move_.sources].is_partial;
    Vector batches[kRows];
    UNISONO_NO_UNROLL
    for (u32 first = 0;; first += kRows) {
      const bool loads = first < move_.sources, is_last = move_.sources <= kRows || !loads;
      const u32 count = loads ? move_.sources - first : first / kRows;
      if (loads && !load(endpoints_ + first, count)) return false;
      if (!move_.reduces) return true;
      if (move_.widens || !loads) {
        UNISONO_UNROLL
        for (u32 row = 0; row < kRows; row++) {
          if (source(row) >= count || (loads && endpoints_[first + source(row)].is_partial)) continue;
          rows_.set(row, loads ? widen(rows_.row[row][0], rows_.row[row][1], format) : batches[source(row)]);
        }
      }
      const bool weighs = loads && arithmetic->weighs;
      if (weighs)
        weigh_rows(endpoints_ + first, count, depth_shift(), job_.weights, unit_weight(*arithmetic));
      UNISONO_UNROLL
      for (u32 row = 0; row < kRows; row++) {
        if (source(row) >= count) fill_row(rows_.row[row], arithmetic->identity);
      }
      reduce_rows(rows_, depth_shift(), arithmetic, weighs, is_last && !leaves_partials);
      if (is_last) break;
      batches[first / kRows] = rows_.get(0);
    }
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows / 2; row++) {
      if (move_.widens && !leaves_partials && row >> depth_shift() == 0)
        fill_row(rows_.row[row], narrow(rows_.get(row), format));
    }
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
  Rows rows_;
};

template <class Job>
UNISONO_DEVICE_OUTLINED bool move_irregular(const Job* job, const Move* move, u32 tile) {
  arch::assume_shared(job);
  arch::assume_shared(move);
  return IrregularTile<Job>(*job, *move, tile).run();
}

}  // namespace unisono
