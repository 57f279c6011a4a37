// Records what kernels do, in a ring in host memory. Unless they are compiled for tracing, all of it
// vanishes.
#pragma once

#include "layout.h"

namespace unisono {

#if UNISONO_TRACES
// `kind` says what the other values mean.
UNISONO_DEVICE_OUTLINED void leave_mark(u64 state, u32 place, u64 number, u64 first, u64 second) {
  const u64 time = arch::nanoseconds(), index = arch::fetch_add(state + kState_traced, 1);
  const u64 mark = arch::load<u64>(state + kState_trace) + index % kTraceMarks * sizeof(Mark);
  // A reader that is a lap behind must not take half of this mark for the one before.
  arch::store_relaxed(mark + kMark_stamp, 0);
  arch::fence();
  arch::store_relaxed(mark + kMark_time, time);
  arch::store_relaxed(mark + kMark_place, place);
  arch::store_relaxed(mark + kMark_number, number);
  arch::store_relaxed(mark + kMark_words, first);
  arch::store_relaxed(mark + kMark_words + 8, second);
  arch::store_release(mark + kMark_stamp, index + 1);
}
#else
UNISONO_DEVICE void leave_mark(u64, u32, u64, u64, u64) {}
#endif

// Leaves marks for a team, or a block, if this thread speaks for it.
struct Tracer {
  u64 state;
  u32 team;
  bool speaks;

  UNISONO_DEVICE void mark(u32 kind, u32 channel = 0, u64 number = 0, u64 first = 0, u64 second = 0) const {
    if (UNISONO_TRACES && speaks) leave_mark(state, kind | channel << 8 | team << 16, number, first, second);
  }
  UNISONO_DEVICE void end(bool has_failed) const {
    if (has_failed) mark(kMarkAbort);
    mark(kMarkEnd);
  }
};

}  // namespace unisono
