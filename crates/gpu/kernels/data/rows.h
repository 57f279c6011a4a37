// One lane's rows of a tile, and what every kind of tile does with them.
//
// A `Job` holds the moves. It tells the data loop how its caller reduces, how flagged data is framed, and in
// which call.
#pragma once

#include "data/move.h"
#include "launch/waiting.h"

namespace unisono {

struct Rows {
  // Zeroed, or the assembler would keep rows that a tile does not load alive from the tile before.
  u32 row[kRows][4] = {};

  UNISONO_DEVICE Vector get(u32 at) const { return {{row[at][0], row[at][1], row[at][2], row[at][3]}}; }
  UNISONO_DEVICE void set(u32 at, Vector data) {
    UNISONO_UNROLL
    for (u32 i = 0; i < 4; i++) row[at][i] = data.word[i];
  }
};

// Which of a tile's sources a row holds, if it is 2^`depth_shift` deep.
UNISONO_DEVICE u32 source_in(u32 row, u32 depth_shift) {
  return source_of_row<kRows>(row) & (kRows - 1) >> depth_shift;
}

// Readies the wave's scalars for rows that hold `count` sources.
UNISONO_DEVICE_OUTLINED void weigh_rows(const Endpoint* sources, u32 count, u32 depth_shift,
                                        const u64* weights, u64 unit) {
  const u32 row = arch::thread_index() % arch::kWave, source = source_in(row % kRows, depth_shift);
  arch::sync_wave();
  if (row < kRows)
    row_weights()[row] =
        source < count && !sources[source].is_partial ? weights[sources[source].sender] : unit;
  arch::sync_wave();
}

UNISONO_DEVICE bool holds_line_flag() { return arch::thread_index() % kLineLanes == kLineLanes - 1; }

// The bytes of data that come before the frame of a position.
template <Frame kFrame>
UNISONO_DEVICE u32 framed_before(u32 position) {
  return kFrame == Frame::kLine ? position / kLineLanes * (16 * (kLineLanes - 1)) : position * kPacketData;
}

// The whole wave calls it, just after it has met.
template <Frame kFrame>
UNISONO_DEVICE void store_frame(u64 address, Vector data, u64 flag, bool is_active) {
  if constexpr (kFrame == Frame::kLine) {
    const u32 low = holds_line_flag() ? u32(flag) : data.word[2],
              high = holds_line_flag() ? u32(flag >> 32) : data.word[3];
    arch::store_line(is_active, address, {{data.word[0], data.word[1], low, high}});
  } else if (is_active) {
    arch::store_packet(address, {{data.word[0], u32(flag), data.word[1], u32(flag)}});
  }
}

// A peer may die between its header and its data. Gives false on abort.
template <class Job>
UNISONO_DEVICE_OUTLINED bool keep_awaiting_rows(const Job* job, const Endpoint* sources, u32 depth_shift,
                                                u32 missing) {
  if (arch::wave_any(must_give_up(*job->context))) return false;
  UNISONO_NO_UNROLL
  for (u32 row = 0; row < kRows; row++) {
    if (missing >> row & 1)
      report_wait(*job->context, sources[source_in(row, depth_shift)].sender, kInCollective, job->call());
  }
  return true;
}

// Polls the `awaited` rows, a bit for each, until they have all arrived. Gives false on abort.
template <class Job, class Address>
UNISONO_DEVICE bool await_frames(const Job& job, Rows& rows, const Endpoint* sources, u32 count,
                                 u32 depth_shift, u32 awaited, Address address) {
  constexpr bool kLines = Job::kFrame == Frame::kLine;
  const u64 flag = job.flag(*sources);
  Polling polling;
  for (u32 missing = awaited; arch::wave_any(missing != 0);) {
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      kLines ? arch::load_line(awaited >> row & 1, address(row), rows.row[row])
             : arch::load_packet_if(awaited >> row & 1, address(row), rows.row[row]);
    }
    // This branch keeps the assembler from waiting for some loads before it has started all.
    if (polling.is_time_to_check() && !keep_awaiting_rows(&job, sources, depth_shift, missing)) return false;
    missing = 0;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const bool is_there = kLines ? (rows.row[row][2] | u64(rows.row[row][3]) << 32) == flag
                                   : has_arrived(rows.get(row), u32(flag));
      missing |= u32(!is_there) << row;
    }
    missing &= kLines && !holds_line_flag() ? 0 : awaited;
  }
  const u32 lane = arch::thread_index() % arch::kWave;
  if (polling.has_checked() && lane < count && sources[lane].is_flagged)
    report_progress(*job.context, sources[lane].sender);
  UNISONO_UNROLL
  for (u32 row = 0; row < kRows; row++) {
    if (!kLines && awaited >> row & 1) rows.row[row][1] = rows.row[row][2];
  }
  return true;
}

}  // namespace unisono
