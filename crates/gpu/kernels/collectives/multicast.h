// Runs a step that reduces one slot of every rank into that same slot, through the switch between the GPUs.
#pragma once

#include "layout.h"
#include "unisono/arch/multicast.h"

namespace unisono {

// A slot is whole vectors long, so a ragged end takes along some bytes that nobody reads.
template <arch::Addend kAddend>
UNISONO_DEVICE bool sum_in_switch(u64 address, u32 bytes, u32 thread, u32 threads) {
  constexpr u32 kInFlight = 8;
  const u32 pace = 16 * threads;
  arch::fence_aliases();
  UNISONO_NO_UNROLL
  for (u32 first = 16 * thread; first < bytes; first += kInFlight * pace) {
    Vector sums[kInFlight];
    UNISONO_UNROLL
    for (u32 i = 0; i < kInFlight; i++) {
      if (first + i * pace < bytes) sums[i] = arch::multicast_sum<kAddend>(address + first + i * pace);
    }
    UNISONO_UNROLL
    for (u32 i = 0; i < kInFlight; i++) {
      if (first + i * pace < bytes) arch::multicast_store(address + first + i * pace, sums[i]);
    }
  }
  arch::fence_aliases();
  return true;
}

// `offset` is that of the slot in every arena. Gives false for what the switch cannot compute, and the step
// then runs on each rank's own addresses.
UNISONO_DEVICE_OUTLINED bool run_in_switch(const Context& context, const Arithmetic& arithmetic, u64 offset,
                                           u32 bytes, u32 thread, u32 threads) {
  if (Fold(arithmetic.fold) != Fold::kAdd || arithmetic.weighs ||
      Finish(arithmetic.finish) != Finish::kNothing)
    return false;
  const u64 address = arch::load<u64>(context.state + kState_multicast) + offset;
  switch (Format(arithmetic.format)) {
    case Format::kF32:
      return sum_in_switch<arch::Addend::kF32>(address, bytes, thread, threads);
    case Format::kF16:
      return sum_in_switch<arch::Addend::kF16>(address, bytes, thread, threads);
    case Format::kBF16:
      return sum_in_switch<arch::Addend::kBF16>(address, bytes, thread, threads);
    case Format::kF64:
      return sum_in_switch<arch::Addend::kF64>(address, bytes, thread, threads);
    case Format::kI32:
      return sum_in_switch<arch::Addend::kInteger32>(address, bytes, thread, threads);
    case Format::kI64:
      return sum_in_switch<arch::Addend::kInteger64>(address, bytes, thread, threads);
    default:
      return false;
  }
}

}  // namespace unisono
