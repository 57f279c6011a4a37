// Records what kernels do, in a ring in host memory. Unless they are compiled for tracing, all of it
// vanishes.
#pragma once

#include "layout.h"

#define UNISONO_FIELD(base, Struct, field) ((base) + k##Struct##_##field)

namespace unisono {

#if UNISONO_TRACES
// `kind` says what the other values mean.
UNISONO_DEVICE_OUTLINED void trace(u64 state, u32 kind, u32 channel, u64 number, u64 first, u64 second) {
  const u64 time = arch::nanoseconds(), index = arch::fetch_add(UNISONO_FIELD(state, State, traced), 1);
  const u64 mark = arch::load<u64>(UNISONO_FIELD(state, State, trace)) + index % kTraceMarks * sizeof(Mark);
  // A reader that is a lap behind must not take half of this mark for the one before.
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, stamp), 0);
  arch::fence();
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, time), time);
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, place), kind | channel << 8 | arch::block_index() << 16);
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, number), number);
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, words), first);
  arch::store_relaxed(UNISONO_FIELD(mark, Mark, words) + 8, second);
  arch::store_release(UNISONO_FIELD(mark, Mark, stamp), index + 1);
}
#else
UNISONO_DEVICE void trace(u64, u32, u32, u64, u64, u64) {}
#endif

// For what a whole block does.
UNISONO_DEVICE void trace_block(const Context& context, u32 kind, u32 channel = 0, u64 number = 0,
                                const u64 (&signature)[2] = {0, 0}) {
  if (UNISONO_TRACES && arch::thread_index() == 0)
    trace(context.state, kind, channel, number, signature[0], signature[1]);
}

// Marks a block's start and, when it goes out of scope, its end.
struct TracedLaunch {
  const Context& context;

  UNISONO_DEVICE explicit TracedLaunch(const Context& context) : context(context) {
    if (UNISONO_TRACES) arch::await_previous_kernel();
    trace_block(context, kMarkLaunch);
  }
  UNISONO_DEVICE ~TracedLaunch() {
    if (!UNISONO_TRACES) return;
    if (arch::load_relaxed(UNISONO_FIELD(context.state, State, failed)) != 0)
      trace_block(context, kMarkAbort);
    trace_block(context, kMarkEnd);
  }
};

}  // namespace unisono
