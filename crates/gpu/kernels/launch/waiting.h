// What every wait needs: a way out on abort, and a way to tell the host whom it is waiting for.
#pragma once

#include "layout.h"

namespace unisono {

UNISONO_DEVICE bool has_failed(const Context& context) {
  return arch::load_relaxed(context.state + kState_failed) != 0;
}

// The host's word is across the bus, so it is read only by waits that are already slow.
UNISONO_DEVICE_OUTLINED bool must_give_up(const Context& context) {
  if (has_failed(context)) return true;
  if (arch::load_relaxed(context.status + kStatus_abort) == 0) return false;
  arch::store_relaxed(context.state + kState_failed, 1);
  return true;
}

struct Signature {
  u64 count, kind;
};

// The first failure is reported, and ends every other wait.
UNISONO_DEVICE_OUTLINED void fail(const Context& context, u32 kind, u32 place, Signature ours,
                                  Signature theirs) {
  if (arch::fetch_add(context.state + kState_failed, 1) != 0) return;
  arch::store_relaxed(context.status + kStatus_ours, ours.count);
  arch::store_relaxed(context.status + kStatus_ours + 8, ours.kind);
  arch::store_relaxed(context.status + kStatus_theirs, theirs.count);
  arch::store_relaxed(context.status + kStatus_theirs + 8, theirs.kind);
  arch::store_release(context.status + kStatus_failure, kind | u64(place) << 32);
}

UNISONO_DEVICE u64 peer_status(const Context& context, u32 place) {
  return context.status + sizeof(Status) + place * sizeof(PeerStatus);
}

UNISONO_DEVICE_OUTLINED void report_progress(const Context& context, u32 place) {
  arch::store_relaxed(peer_status(context, place) + kPeerStatus_wait, 0);
  arch::store_relaxed(peer_status(context, place) + kPeerStatus_progress, 1);
}

// Tells the watcher that the rank at `place` is awaited.
UNISONO_DEVICE_OUTLINED void report_wait(const Context& context, u32 place, u32 kind, Signature call) {
  arch::store_relaxed(context.status + kStatus_awaited_call, call.count);
  arch::store_relaxed(context.status + kStatus_awaited_call + 8, call.kind);
  arch::store_relaxed(peer_status(context, place) + kPeerStatus_wait, kind);
}

// Counts the turns of a loop that polls.
struct Polling {
  static constexpr u32 kTurnsBetweenChecks = 256;
  u32 turns = 0;

  UNISONO_DEVICE bool is_time_to_check() {
    arch::pause();
    return UNISONO_UNLIKELY(++turns % kTurnsBetweenChecks == 0);
  }
  UNISONO_DEVICE bool has_checked() const { return UNISONO_UNLIKELY(turns >= kTurnsBetweenChecks); }
};

// Polls until `is_ready`, or gives false on abort.
template <class IsReady>
UNISONO_DEVICE bool await_peer(const Context& context, u32 place, Signature call, IsReady is_ready) {
  Polling polling;
  UNISONO_NO_UNROLL
  while (!is_ready()) {
    if (!polling.is_time_to_check()) continue;
    if (must_give_up(context)) return false;
    report_wait(context, place, kInCollective, call);
  }
  if (polling.has_checked()) report_progress(context, place);
  return true;
}

}  // namespace unisono
