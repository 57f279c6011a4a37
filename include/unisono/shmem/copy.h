// The copy loop: 16 bytes a lane and four loads in flight, whatever the alignment of the two sides.
//
// It is inlined into kernels that may run 1,024 threads a block, so it must stay well under 64 registers.
#pragma once

#include "unisono/realign.h"
#include "unisono/shmem/group.h"

namespace unisono::shmem::detail {

// A source that the caller's own threads have written.
struct Own {
  static UNISONO_DEVICE Vector vector(u64 address) { return arch::load_any(address); }
  static UNISONO_DEVICE u64 word(u64 address, u32 bytes) { return arch::load_any(address, bytes); }
};

// One that others write, so that a copy in this multiprocessor's cache could be stale.
struct Foreign {
  static UNISONO_DEVICE Vector vector(u64 address) { return arch::load_packet(address); }
  static UNISONO_DEVICE u64 word(u64 address, u32 bytes) { return arch::load_word(address, bytes); }
};

// Moves a lane's vectors, `kInFlight` at a time, while as many are left before `end`.
template <class Source, u32 kInFlight, bool kIsSkewed>
UNISONO_DEVICE void copy_vectors(u64& to, u64& from, u64 end, u32 step, u32 skew) {
  UNISONO_NO_UNROLL
  while (to + (kInFlight - 1) * step < end) {
    Vector low[kInFlight], high[kInFlight];
    UNISONO_UNROLL
    for (u32 row = 0; row < kInFlight; row++, from += step) {
      low[row] = Source::vector(from);
      if (kIsSkewed) high[row] = Source::vector(from + 16);
    }
    UNISONO_UNROLL
    for (u32 row = 0; row < kInFlight; row++, to += step) {
      arch::store_any(to, kIsSkewed ? realign(low[row], high[row], skew) : low[row]);
    }
  }
}

// The bytes outside [head, tail), in words of `kUnit`.
template <class Source, u32 kUnit>
UNISONO_DEVICE void copy_edges(u64 to, u64 from, u32 head, u64 tail, u32 edges, u32 lane, u32 lanes) {
  UNISONO_NO_UNROLL
  for (u32 edge = kUnit * lane; edge < edges; edge += kUnit * lanes) {
    const u64 at = edge < head ? edge : edge - head + tail;
    arch::store_any(to + at, kUnit, Source::word(from + at, kUnit));
  }
}

// The threads of the scope share the copy, and do not sync. Unless it is bulk, it takes fewer registers.
template <Scope kScope, class Source, bool kIsBulk = true>
UNISONO_DEVICE void copy(u64 to, u64 from, u64 bytes) {
  const u32 lane = Group<kScope>::lane(), lanes = Group<kScope>::lanes();
  // Skewed loads reach into the vectors on either side, which must still be part of the source.
  const u32 margin = (to ^ from) % 16 != 0 ? 16 : 0;
  // A wave that stores whole cache lines spares the memory a read of their other parts.
  const u32 grain = !kIsBulk || kScope == Scope::kThread || bytes < 8192 ? 16 : 128;
  u32 head = ((0 - to - margin) & (grain - 1)) + margin;
  const u64 body = bytes > head + margin ? (bytes - head - margin) / 16 * 16 : 0;
  if (body == 0) head = 0;
  if ((to | from | bytes) % 4 == 0) {
    copy_edges<Source, 4>(to, from, head, head + body, bytes - body, lane, lanes);
  } else {
    copy_edges<Source, 1>(to, from, head, head + body, bytes - body, lane, lanes);
  }
  const u64 end = to + head + body;
  const u32 skew = (from + head) % 16, step = 16 * lanes;
  to += head + 16 * lane;
  from += head + 16 * lane - u64(skew);
  if (skew == 0) {
    if (kIsBulk) copy_vectors<Source, 4, false>(to, from, end, step, 0);
    copy_vectors<Source, 1, false>(to, from, end, step, 0);
  } else {
    if (kIsBulk) copy_vectors<Source, 2, true>(to, from, end, step, skew);
    copy_vectors<Source, 1, true>(to, from, end, step, skew);
  }
}

}  // namespace unisono::shmem::detail
