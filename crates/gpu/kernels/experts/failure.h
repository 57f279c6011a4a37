// How these kernels fail, and their one wait.
#pragma once

#include "experts/layout.h"

namespace unisono::experts {

UNISONO_DEVICE u64 failed_word(const Launch& launch) { return launch.pe.heap + shmem::kHeader_failed; }
UNISONO_DEVICE bool has_failed(const Launch& launch) { return arch::load_relaxed(failed_word(launch)) != 0; }

// The rank's first fault is reported, and ends its other waits.
UNISONO_DEVICE_OUTLINED void fail(const Launch& launch, Fault fault, u64 subject, u64 seen, u64 limit) {
  if (arch::fetch_add(failed_word(launch), 1) != 0) return;
  const u64 finding = launch.status + kStatus_finding;
  if (fault == Fault::kCallsDiffer) {
    // The last two numbers are the addresses of the peer's header and of this rank's.
    for (u32 at = 0; at < sizeof(Signature); at += 8) {
      arch::store_relaxed(finding + kFinding_theirs + at, arch::load<u64>(seen + at));
      arch::store_relaxed(finding + kFinding_ours + at, arch::load<u64>(limit + at));
    }
  }
  arch::store_relaxed(finding + kFinding_subject, subject);
  arch::store_relaxed(finding + kFinding_seen, seen);
  arch::store_relaxed(finding + kFinding_limit, limit);
  arch::store_release(finding + kFinding_fault, u64(fault));
}

// Waits for a peer to raise a word to `count`, or gives false on failure. The host judges how long is too
// long.
UNISONO_DEVICE bool await_peer(const Launch& launch, u64 word, u64 count, u32 peer) {
  constexpr u32 kTurnsBetweenChecks = 256;
  const u64 mark = launch.status + kStatus_awaited + 8 * peer;
  bool is_marked = false;
  UNISONO_NO_UNROLL
  for (u32 turns = 1; arch::load_relaxed(word) < count; turns++) {
    arch::pause();
    if (turns % kTurnsBetweenChecks != 0) continue;
    if (arch::load_relaxed(launch.pe.status + shmem::kStatus_abort) != 0) arch::add(failed_word(launch), 1);
    if (has_failed(launch)) return false;
    arch::store_relaxed(mark, count << 8 | launch.call.signature.kind);
    is_marked = true;
  }
  arch::acquire(word);
  if (is_marked) arch::store_relaxed(mark, 0);
  return true;
}

}  // namespace unisono::experts
