// Keeps a failed call's kernel, and so its stream, from ending before the program has taken the failure.
#pragma once

#include "layout.h"

namespace unisono {

// One thread calls it. `hold` is the address of a `Hold`.
UNISONO_DEVICE void await_verdict(u64 hold) {
  arch::store_relaxed(hold + kHold_is_held, 1);
  u64 verdict;
  while ((verdict = arch::load_relaxed(hold + kHold_verdict)) == 0) arch::sleep();
  if (verdict == kVerdictTrap) arch::trap();
}

// Fills an output of floats with NaN, which is every bit set in all but the FNUZ encodings. The whole block
// calls it.
UNISONO_DEVICE_OUTLINED void poison(u64 address, u64 bytes, Format format) {
  if (format >= Format::kI8) return;
  const u32 nan = UNISONO_FNUZ_FP8 && format >= Format::kE4M3 ? 0x80808080u : ~0u;
  const u64 end = address + bytes;
  UNISONO_NO_UNROLL
  for (u64 at = (address & ~15ull) + 16 * arch::thread_index(); at < end; at += 16 * arch::block_size()) {
    if (at >= address && at + 16 <= end) {
      arch::store<Vector>(at, {{nan, nan, nan, nan}});
      continue;
    }
    UNISONO_NO_UNROLL
    for (u64 byte = at < address ? address : at; byte < at + 16 && byte < end; byte++)
      arch::store<u8>(byte, u8(nan));
  }
}

}  // namespace unisono
