// Waits that end on an abort, at the deadline or when their peer has left, and how a kernel reports a fault.
#pragma once

#include "unisono/shmem/common.h"

namespace unisono::shmem::detail {

constexpr i32 kAnyPe = -1;

struct Wait {
  u64 address;
  Type type;
  Compare compare;
  u64 expected;
  i32 peer;
};

UNISONO_DEVICE i64 sign_extend(u64 bits, u32 bytes) {
  return i64(bits << (64 - 8 * bytes)) >> (64 - 8 * bytes);
}

UNISONO_DEVICE bool is_over(const Wait& wait, u64 seen) {
  const u32 bytes = bytes_of(wait.type);
  if (wait.type == Type::kF32)
    return holds(copy_bits<float>(seen), wait.compare, copy_bits<float>(wait.expected));
  if (wait.type == Type::kF64)
    return holds(copy_bits<double>(seen), wait.compare, copy_bits<double>(wait.expected));
  if (!is_signed(wait.type)) return holds(seen, wait.compare, wait.expected);
  return holds(sign_extend(seen, bytes), wait.compare, sign_extend(wait.expected, bytes));
}

// The PE's first fault is reported, and ends its other waits.
UNISONO_DEVICE void report(const Pe& pe, Fault fault, const Wait& wait, u64 seen) {
  if (arch::fetch_add(pe.heap + kHeader_failed, 1) != 0) return;
  arch::store_relaxed(pe.status + kStatus_expected, wait.expected);
  arch::store_relaxed(pe.status + kStatus_seen, seen);
  arch::store_relaxed(pe.status + kStatus_address, wait.address);
  arch::store_relaxed(pe.status + kStatus_peer, wait.peer);
  arch::store_relaxed(pe.status + kStatus_compare, u64(wait.compare));
  arch::store_relaxed(pe.status + kStatus_dtype, u64(wait.type));
  arch::store_release(pe.status + kStatus_fault, u64(fault));
}

// Why a wait that began at `since` must end, if it must.
UNISONO_DEVICE Fault judge(const Pe& pe, i32 peer, u64 since) {
  // The host's words are across the bus, so only waits that are already slow read them.
  constexpr u64 kSlowNanoseconds = 1000000;
  if (arch::load_relaxed(pe.heap + kHeader_failed) != 0) return Fault::kAborted;
  const u64 waited = arch::nanoseconds() - since;
  if (waited < kSlowNanoseconds) return Fault::kNone;
  if (arch::load_relaxed(pe.status + kStatus_abort) != 0) return Fault::kAborted;
  if (peer != kAnyPe && arch::load_acquire(pe.status + kStatus_departed + 8 * peer) > 1)
    return Fault::kDeparture;
  return pe.timeout != 0 && waited >= pe.timeout ? Fault::kDeadline : Fault::kNone;
}

// Polls until `look` is true. Otherwise it gives the reason, which the caller reports.
template <class Look>
UNISONO_DEVICE Fault poll(const Pe& pe, i32 peer, Look look) {
  constexpr u32 kFirstCheck = 16, kTurnsBetweenChecks = 128;
  u64 since = 0;
  UNISONO_NO_UNROLL
  for (u32 turns = 1; !look(); turns++) {
    arch::pause();
    if (turns % kTurnsBetweenChecks != kFirstCheck) continue;
    if (since == 0) since = arch::nanoseconds();
    const Fault fault = judge(pe, peer, since);
    // A peer's last write precedes its leaving.
    if (fault != Fault::kNone) return look() ? Fault::kNone : fault;
  }
  return Fault::kNone;
}

UNISONO_DEVICE bool await(const Pe& pe, const Wait& wait, u64& seen) {
  const Fault fault = poll(pe, wait.peer, [&] {
    seen = arch::acquire_word(wait.address, bytes_of(wait.type));
    return is_over(wait, seen);
  });
  if (fault != Fault::kNone) report(pe, fault, wait, seen);
  return fault == Fault::kNone;
}

// For a word of the library's own, which only rises.
UNISONO_DEVICE bool await_count(const Pe& pe, u64 address, u64 count, i32 peer) {
  u64 seen;
  return await(pe, {address, Type::kU64, Compare::kAtLeast, count, peer}, seen);
}

// The state of the slot that serves `ticket` in a ring of `slots`.
UNISONO_DEVICE u64 slot_state(Phase phase, u64 ticket, u32 slots) {
  return 4 * (ticket / slots) + u64(phase);
}

}  // namespace unisono::shmem::detail
