// Moves tiles in which every row is whole and aligned, or lies past the end. Nearly all bytes go this way.
#pragma once

#include "data/rows.h"

namespace unisono {

// Moves `tile`, and also the one `kGap` further on if `has_second`, which keeps more loads in flight. Only a plain
// copy has the registers for that. Gives false on abort.
template <u32 kDepthShift, bool kFlagged, u32 kGap, class Job>
UNISONO_DEVICE bool move_regular(const Job& job, const Move& move, const Endpoint* endpoints, u32 tile,
                                 bool has_second) {
  constexpr u32 kDepth = 1 << kDepthShift, kWidth = kRows / kDepth, kTiles = kFlagged || kWidth > 1 ? 1 : 2;
  constexpr bool kLines = kFlagged && Job::kFrame == Frame::kLine, kPackets = kFlagged && !kLines;
  // From one row to the next, in a buffer and in flagged slots.
  constexpr i32 kPace = arch::kWave * (kLines     ? 14
                                       : kPackets ? kPacketData
                                                  : 16),
                kFramePace = arch::kWave * 16;
  const u32 position = tile * kDepth * arch::kWave + arch::thread_index() % arch::kWave, count = move.sources;
  const u32 offset =
      kLines ? 16 * (position - position / kLineLanes) : kPace / arch::kWave * position - move.lead;
  const i32 left = kLines && holds_line_flag() ? 0 : move.bytes - offset;
  const i32 frames_left = move.bytes - framed_before<Job::kFrame>(position);

  Rows rows[kTiles];
  if constexpr (kWidth > 1) {
    UNISONO_UNROLL
    for (u32 row = 1; row < kRows; row++) {
      if (source_in(row, kDepthShift) > 0) fill_row(rows[0].row[row], job.arithmetic().identity);
    }
  }
  Endpoint sources[kWidth];
  UNISONO_UNROLL
  for (u32 i = 0; i < kWidth; i++) {
    sources[i] = endpoints[i < count ? i : 0];
    sources[i].address += kFlagged && sources[i].is_flagged ? 16 * position : offset;
    sources[i].is_flagged &= i < count;
  }
  auto source = [&](u32 row) -> const Endpoint& { return sources[source_in(row, kDepthShift)]; };
  UNISONO_UNROLL
  for (u32 own = 0; own < kTiles; own++) {
    if (own > 0 && !has_second) break;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const i32 at = (own * kGap * kDepth + row % kDepth) * kPace;
      const bool loads =
          (source_in(row, kDepthShift) < count) & !(kFlagged & source(row).is_flagged) & (at < left);
      if constexpr (kPackets) {
        if (loads) fill_row(rows[own].row[row], arch::load<u64>(source(row).address + at));
      } else {
        arch::load_if(loads, source(row).address + at, source(row).streams, rows[own].row[row]);
      }
    }
  }
#ifdef K_PF
  if constexpr (!kFlagged && kWidth > 1) {
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++) {
      const i32 at = (kGap * kDepth + row % kDepth) * kPace;
      if (source(row).streams & (at < left)) asm volatile("prefetch.global.L2 [%0];" ::"l"(source(row).address + at));
    }
  }
#endif
  if constexpr (kFlagged) {
    u32 awaited = 0;
    UNISONO_UNROLL
    for (u32 row = 0; row < kRows; row++)
      awaited |= u32(source(row).is_flagged & (i32(row % kDepth) * kPace < frames_left)) << row;
    auto address = [&](u32 row) { return source(row).address + row % kDepth * kFramePace; };
    if (!await_frames(job, rows[0], endpoints, count, kDepthShift, awaited, address)) return false;
  }

  if constexpr (kWidth > 1) {
    const bool weighs = job.arithmetic().weighs, finishes = !endpoints[count].is_partial;
    if (weighs) weigh_rows(endpoints, count, kDepthShift, job.weights, unit_weight(job.arithmetic()));
    reduce_rows(rows[0], kDepthShift, job.arithmetics, weighs, finishes);
  }

  UNISONO_NO_UNROLL
  for (u32 i = count; i < count + move.destinations; i++) {
    const Endpoint to = endpoints[i];
    if (kWidth == 1 && to.address == endpoints[0].address) continue;
    if (kFlagged && to.is_flagged) {
      arch::sync_wave();
      UNISONO_UNROLL
      for (i32 row = 0; row < i32(kDepth); row++) {
        store_frame<Job::kFrame>(to.address + 16 * position + row * kFramePace, rows[0].get(row),
                                 job.flag(to), row * kPace < frames_left);
      }
      continue;
    }
    UNISONO_UNROLL
    for (u32 own = 0; own < kTiles; own++) {
      if (own > 0 && !has_second) break;
      UNISONO_UNROLL
      for (u32 row = 0; row < kDepth; row++) {
        const i32 at = (own * kGap * kDepth + row) * kPace;
        const Vector data = rows[own].get(row);
        if (kPackets && at < left)
          arch::store<u64>(to.address + offset + at, data.word[0] | u64(data.word[1]) << 32);
        if (!kPackets) arch::store_if(at < left, to.address + offset + at, to.streams, data);
      }
    }
  }
  return true;
}

}  // namespace unisono
