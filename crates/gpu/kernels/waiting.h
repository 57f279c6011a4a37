// What every wait needs: a way out on abort, and a way to tell the host whom it is waiting for.
#pragma once

#include "hold.h"
#include "trace.h"

namespace unisono {

UNISONO_DEVICE bool has_failed(const Context& context) {
  return arch::load_relaxed(UNISONO_FIELD(context.state, State, failed)) != 0;
}

// The host's word is across the bus, so it is read only by waits that are already slow.
UNISONO_DEVICE bool must_give_up(const Context& context) {
  if (has_failed(context)) return true;
  if (arch::load_relaxed(UNISONO_FIELD(context.status, Status, abort)) == 0) return false;
  arch::store_relaxed(UNISONO_FIELD(context.state, State, failed), 1);
  return true;
}

// The whole block calls this at its end. It gives true, once the program has taken it, after a failure.
UNISONO_DEVICE bool hold_if_failed(const Context& context) {
  arch::sync_block();
  const bool holds = arch::thread_index() == 0 && has_failed(context);
  if (holds) await_verdict(context.hold);
  return arch::block_any(holds);
}

// The first failure is reported, and ends every other wait.
UNISONO_DEVICE void fail(const Context& context, u32 kind, u32 peer, const u64 (&ours)[2],
                         const u64 (&theirs)[2]) {
  if (arch::fetch_add(UNISONO_FIELD(context.state, State, failed), 1) != 0) return;
  for (u32 word = 0; word < 2; word++) {
    arch::store_relaxed(UNISONO_FIELD(context.status, Status, ours) + 8 * word, ours[word]);
    arch::store_relaxed(UNISONO_FIELD(context.status, Status, theirs) + 8 * word, theirs[word]);
  }
  arch::store_release(UNISONO_FIELD(context.status, Status, failure), kind | u64(peer) << 32);
}

UNISONO_DEVICE void report_progress(const Context& context, u32 peer) {
  arch::store_relaxed(UNISONO_FIELD(context.status, Status, waits) + 8 * peer, 0);
  arch::store_relaxed(UNISONO_FIELD(context.status, Status, progress) + 8 * peer, 1);
}

// Tells the watcher that `peer` is awaited, in the round `mark`, or in a transfer if that is 1. 0 ends the
// wait.
UNISONO_DEVICE void report_wait(const Context& context, u32 peer, u64 mark, const u64 (&call)[2]) {
  if (mark == 0) return report_progress(context, peer);
  arch::store_relaxed(UNISONO_FIELD(context.status, Status, awaited_call), call[0]);
  arch::store_relaxed(UNISONO_FIELD(context.status, Status, awaited_call) + 8, call[1]);
  arch::store_relaxed(UNISONO_FIELD(context.status, Status, waits) + 8 * peer, mark);
}

struct Patience {
  static constexpr u32 kTurnsBetweenChecks = 256;
  u32 turns = 0;

  UNISONO_DEVICE bool is_time_to_check() {
    arch::pause();
    return ++turns % kTurnsBetweenChecks == 0;
  }
  UNISONO_DEVICE bool has_run_out(const Context& context) {
    return is_time_to_check() && must_give_up(context);
  }
};

// Polls until `is_ready`, or gives false on abort.
template <class IsReady>
UNISONO_DEVICE bool await_peer(const Context& context, u32 peer, u64 mark, const u64 (&call)[2],
                               IsReady is_ready) {
  Patience patience;
  bool reported = false;
  while (!is_ready()) {
    if (!patience.is_time_to_check()) continue;
    if (must_give_up(context)) return false;
    report_wait(context, peer, mark, call);
    reported = true;
  }
  if (reported) report_progress(context, peer);
  return true;
}

}  // namespace unisono
