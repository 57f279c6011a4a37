// A block's side of the proxy, which stands in for all ranks on other machines.
#pragma once

#include "rounds.h"

namespace unisono {

UNISONO_DEVICE bool is_far(const Border& border, u32 rank) { return border.far >> rank & 1; }

UNISONO_DEVICE u64 gate_address(const Border& border, u32 channel, u32 field) {
  return border.gates + channel * sizeof(Gate) + field;
}

// Takes the place of the greetings.
UNISONO_DEVICE void post_round(const Border& border, u32 channel, u64 round, u32 earlier_rounds,
                               const u64 (&signature)[2], u64 scalar) {
  arch::store_relaxed(gate_address(border, channel, kGate_signature), signature[0]);
  arch::store_relaxed(gate_address(border, channel, kGate_signature) + 8, signature[1]);
  arch::store_relaxed(gate_address(border, channel, kGate_earlier_rounds), earlier_rounds);
  arch::store_relaxed(gate_address(border, channel, kGate_scalar), scalar);
  arch::store_release(gate_address(border, channel, kGate_begun), round);
}

// Gives false on abort. The proxy knows which peer is late, and reports that itself.
UNISONO_DEVICE bool await_proxy(const Context& context, const Border& border, u32 channel, u64 counter) {
  for (Patience patience; arch::load_acquire(gate_address(border, channel, kGate_ready)) < counter;) {
    if (patience.has_run_out(context)) return false;
  }
  return true;
}

UNISONO_DEVICE u64 crossing_area(const Context& context, const Border& border, u32 channel, u32 crosses) {
  const u64 area = u64(channel) * context.area_bytes[kSimple];
  return crosses == kInbound ? border.inbox + area : border.outbox + kOutboxAreas * area;
}

}  // namespace unisono
