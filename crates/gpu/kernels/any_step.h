// Runs any step that the data loop does not: other operators than a sum, partial results, more than
// eight sources, LL, and the ragged end of LL128. It takes one vector of one source at a time.
#pragma once

#include "arithmetic.h"
#include "move.h"

namespace unisono {

// One lane's vector of a step.
struct Spot {
  u64 position;  // Counts flag shares too under LL128.
  u64 offset;    // Of its data in a buffer.
  u32 bytes;     // Of data: under 16 at the end, and 0 for a flag.
  bool active;
};

struct Carrier {
  const Context* context;
  u64 round;
  u32 protocol;
};

struct Loaded {
  Vector data;
  bool arrived;
};

UNISONO_DEVICE Vector load_ragged(u64 address, u32 bytes) {
  if (bytes == 16 && address % 16 == 0) return arch::load<Vector>(address);
  Vector data{};
  UNISONO_UNROLL
  for (u32 i = 0; i < 16; i++)
    data.word[i / 4] |= i < bytes ? u32(arch::load<u8>(address + i)) << i % 4 * 8 : 0;
  return data;
}

// The whole wave calls these two.
UNISONO_DEVICE_OUTLINED Loaded load_spot(Carrier carrier, u64 address, bool is_slot, Spot spot) {
  if (!is_slot || carrier.protocol == kSimple) return {load_ragged(address + spot.offset, spot.bytes), true};
  for (Patience patience;;) {
    Vector data{};
    bool missing = false;
    if (carrier.protocol == kLL128) {
      data = arch::load_line(address + 16 * spot.position, spot.active);
      missing = spot.active && LineWalk::is_flag(spot.position) && !holds_line_flag(data, carrier.round);
    } else if (spot.active) {
      Vector low = arch::load_packet(address + 2 * spot.offset);
      Vector high = spot.bytes > 8 ? arch::load_packet(address + 2 * spot.offset + 16) : low;
      data = {{low.word[0], low.word[2], high.word[0], high.word[2]}};
      missing = !has_arrived(low, carrier.round) || !has_arrived(high, carrier.round);
    }
    if (!arch::wave_any(missing)) return {data, true};
    if (arch::wave_any(patience.has_run_out(*carrier.context))) return {data, false};
  }
}

UNISONO_DEVICE_OUTLINED void store_spot(Carrier carrier, u64 address, bool is_slot, Spot spot, Vector data) {
  if (!is_slot || carrier.protocol == kSimple) {
    address += spot.offset;
    if (spot.bytes < 16) return store_bytes(address, data, spot.bytes);
    address % 16 == 0 ? arch::store<Vector>(address, data) : store_skewed(address, data);
  } else if (carrier.protocol == kLL128) {
    bool is_flag = LineWalk::is_flag(spot.position);
    arch::store_line(address + 16 * spot.position, is_flag ? repeat(carrier.round) : data, spot.active);
  } else if (spot.active) {
    for (u32 half = 0; half < (spot.bytes > 8 ? 2 : 1); half++) {
      u64 payload = half ? unit_at<Integer64>(data, 1) : unit_at<Integer64>(data, 0);
      arch::store_packet(address + 2 * spot.offset + 16 * half, make_packet(payload, carrier.round));
    }
  }
}

// What a reducing step needs beside its addresses.
struct Reducer {
  const u64* scalars;  // Each rank's, repeated to fill the word.
  u32 dtype, op, planes, plane_bytes;
};

// Partial results fill their vector however few elements it holds.
UNISONO_DEVICE Spot widened(Spot spot) {
  return {spot.position, spot.offset, spot.bytes ? 16u : 0u, spot.active};
}

// The canonical order is that of a binary counter: a source is combined with one earlier group for each
// trailing 1 in its number, and what is left over is combined from the smallest group up.
UNISONO_DEVICE Loaded reduce_plane(const Move& move, Carrier carrier, const Reducer& reducer, Spot spot,
                                   u32 plane) {
  Vector groups[8];
  u32 depth = 0;
  UNISONO_NO_UNROLL
  for (u32 i = 0; i < move.sources; i++) {
    const Operand source = move.operands[i];
    const u64 address = move.addresses[i] + (source.partial ? plane * reducer.plane_bytes : 0);
    Loaded loaded = load_spot(carrier, address, source.place == kSlot, source.partial ? widened(spot) : spot);
    if (!loaded.arrived) return loaded;
    Vector value = loaded.data;
    if (!source.partial) {
      if (reducer.planes > 1) value = widen(value, reducer.dtype, plane);
      if (reducer.op == kPreMulSum) {
        value = combine(value, widen(repeat(reducer.scalars[source.sender]), reducer.dtype, 0), reducer.dtype,
                        kProduct);
      }
    }
    const bool is_last = i + 1 == move.sources;
    for (u32 carry = i; is_last ? depth > 0 : carry & 1; carry >>= 1) {
      value = combine(groups[--depth], value, reducer.dtype, reducer.op);
    }
    groups[depth++] = value;
  }
  return {groups[0], true};
}

// Runs the step from position `first` on, which begins a line. Gives false on abort.
UNISONO_DEVICE_OUTLINED bool run_any_step(Move move, Carrier carrier, Reducer reducer, bool reduces,
                                          Team team, u64 first) {
  const bool lines = carrier.protocol == kLL128;
  const u64 positions =
      lines ? (move.bytes + kLineData - 1) / kLineData * kLineLanes : (move.bytes + 15) / 16;
  const u32 lane = team.lane % arch::kWave, operands = move.sources + move.destinations;
  for (u64 wave_at = first + team.lane - lane; wave_at < positions; wave_at += team.lanes) {
    Spot spot{wave_at + lane, 0, 0, wave_at + lane < positions};
    spot.offset = lines ? LineWalk::data_offset(spot.position) : 16 * spot.position;
    if (spot.offset < move.bytes && !(lines && LineWalk::is_flag(spot.position))) {
      spot.bytes = move.bytes - spot.offset < 16 ? u32(move.bytes - spot.offset) : 16;
    }

    Vector result{};
    for (u32 plane = 0; plane < (reduces ? reducer.planes : 1); plane++) {
      Loaded loaded = reduces ? reduce_plane(move, carrier, reducer, spot, plane)
                              : load_spot(carrier, move.addresses[0], move.operands[0].place == kSlot, spot);
      if (!loaded.arrived) return false;
      for (u32 i = move.sources; i < operands; i++) {
        if (!move.operands[i].partial) continue;
        store_spot(carrier, move.addresses[i] + plane * reducer.plane_bytes, true, widened(spot),
                   loaded.data);
      }
      if (reduces && reducer.op == kAverage)
        loaded.data = divide(loaded.data, reducer.dtype, carrier.context->ranks);
      result = reduces && reducer.planes > 1 ? narrow(result, loaded.data, reducer.dtype) : loaded.data;
    }
    for (u32 i = move.sources; i < operands; i++) {
      if (move.operands[i].partial || (!reduces && move.addresses[i] == move.addresses[0])) continue;
      store_spot(carrier, move.addresses[i], move.operands[i].place == kSlot, spot, result);
    }
  }
  return true;
}

}  // namespace unisono
