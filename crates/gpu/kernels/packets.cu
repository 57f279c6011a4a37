// The kernels for short calls: one round of LL, in which a rank sends packets and then receives them.
//
// The host has turned the plan's two phases into addresses, since at this size every instruction counts.

#include "rounds.h"
#include "sum.h"

namespace unisono {

// Buffers may end, or lie, anywhere.
UNISONO_DEVICE u64 load_data(u64 address, u32 bytes) {
  if (bytes >= 8 && address % 8 == 0) return arch::load<u64>(address);
  if (bytes >= 8 && address % 4 == 0)
    return arch::load<u32>(address) | u64(arch::load<u32>(address + 4)) << 32;
  u64 data = 0;
  UNISONO_UNROLL
  for (u32 i = 0; i < 8; i++) data |= i < bytes ? u64(arch::load<u8>(address + i)) << 8 * i : 0;
  return data;
}

UNISONO_DEVICE void store_data(u64 address, u32 bytes, u64 data) {
  if (bytes >= 8 && address % 8 == 0) return arch::store<u64>(address, data);
  UNISONO_NO_UNROLL
  for (u32 i = 0; i < 8 && i < bytes; i++) arch::store<u8>(address + i, u8(data >> 8 * i));
}

// `kWhole` says that every packet is full and every buffer aligned.
template <u32 kRanks, bool kSums, bool kWhole>
UNISONO_DEVICE void exchange(const Packets& args, u64 round, u32 lanes) {
  const u32 channel = arch::block_index();
  const u32 begin = channel * args.span;
  const u32 end = begin + args.span < args.bytes ? begin + args.span : args.bytes;
  const u32 first = begin + 8 * arch::thread_index();
  const u32 area = (2 * channel + u32(round & 1)) * args.context.area_bytes[kLL] - 2 * begin;
  auto load = [&](u64 buffer, u32 at) {
    return kWhole ? arch::load<u64>(buffer + at) : load_data(buffer + at, end - at);
  };
  auto store = [&](u64 buffer, u32 at, u64 data) {
    kWhole ? arch::store<u64>(buffer + at, data) : store_data(buffer + at, end - at, data);
  };

  trace_block(args.context, kMarkPhase, channel, 0);
  UNISONO_NO_UNROLL
  for (u32 at = first; at < end; at += 8 * lanes) {
    u64 data[kRanks - 1];
    UNISONO_UNROLL
    for (u32 i = 0; i < kRanks - 1; i++) data[i] = args.sends[i].to ? load(args.sends[i].from, at) : 0;
    UNISONO_UNROLL
    for (u32 i = 0; i < kRanks - 1; i++) {
      if (args.sends[i].to)
        arch::store_packet(args.sends[i].to + (area + 2 * at), make_packet(data[i], round));
    }
  }

  trace_block(args.context, kMarkPhase, channel, 1);
  UNISONO_NO_UNROLL
  for (u32 at = first; at < end; at += 8 * lanes) {
    const u64 own = args.own.from ? load(args.own.from, at) : 0;
    Vector packets[kRanks];
    UNISONO_UNROLL
    for (u32 i = 0; i < kRanks; i++) packets[i] = make_packet(args.identity, round);
    for (Patience patience;;) {
      bool all = true;
      UNISONO_UNROLL
      for (u32 i = 0; i < kRanks; i++) {
        if (args.receives[i].from) packets[i] = arch::load_packet(args.receives[i].from + (area + 2 * at));
      }
      UNISONO_UNROLL
      for (u32 i = 0; i < kRanks; i++) all &= has_arrived(packets[i], round);
      if (all) break;
      if (patience.has_run_out(args.context)) return;
    }
    if constexpr (kSums) {
      u32 rows[kRanks][2];
      UNISONO_UNROLL
      for (u32 i = 0; i < kRanks; i++) {
        u64 data = i == args.own_position ? own : data_of(packets[i]);
        rows[i][0] = u32(data);
        rows[i][1] = u32(data >> 32);
      }
      sum_rows<kRanks>(rows, args.dtype, args.scale);
      if (args.own.to) store(args.own.to, at, rows[0][0] | u64(rows[0][1]) << 32);
    } else {
      if (args.own.to) store(args.own.to, at, own);
      UNISONO_UNROLL
      for (u32 i = 0; i < kRanks; i++) {
        if (args.receives[i].from) store(args.receives[i].to, at, data_of(packets[i]));
      }
    }
  }
}

template <u32 kRanks, bool kSums, bool kWhole>
UNISONO_DEVICE void run_packets(const Packets& args) {
  const Context& context = args.context;
  const TracedLaunch traced(context);
  const u32 channel = arch::block_index();
  // The last wave greets, beside the data.
  const u32 lanes = arch::block_size() - arch::kWave;
  const u32 peer = arch::thread_index() - lanes;
  const bool greets = peer < context.ranks && peer != context.rank;
  const bool leads = peer == context.rank;
  const u64 arena = greets ? args.arenas[peer] : 0;

  // The first use of each line of the arguments is slow, and can be had while the previous kernel runs.
  u64 touched = arena ^ context.state ^ args.signature[0] ^ args.own.from;
  UNISONO_UNROLL
  for (u32 i = 0; i < kRanks; i += 2)
    touched ^= args.sends[i].to ^ args.receives[i].from ^ args.receives[i + 1].to;
  arch::await_previous_kernel_after(touched);
  const u64 round = arch::load<u64>(round_address(context, channel));
  trace_block(context, kMarkItem, channel, round, args.signature);
  if (has_failed(context)) {
    // The input may be what a failed call has left, so no peer may get it.
  } else if (arch::thread_index() < lanes) {
    exchange<kRanks, kSums, kWhole>(args, round, lanes);
  } else if (greets) {
    u64 heard[2];
    greet(arena + greeting_offset(context, channel, round, context.rank), round, args.signature);
    hear(context, channel, round, peer, args.signature, 2, heard);
  }
  arch::sync_block();
  // Before every peer's block is resident, the next kernel could take a multiprocessor that one needs.
  arch::admit_next_kernel();
  if (must_scrub(round)) scrub(context, channel, round);
  if (leads) arch::store<u64>(round_address(context, channel), round + 1);
  if (hold_if_failed(context)) poison(args.output, args.output_bytes, args.dtype);
}

#define UNISONO_PACKETS(ranks, name, sums, whole) \
  UNISONO_KERNEL(unisono_##name##_##ranks, Packets, UNISONO_BLOCK) { run_packets<ranks, sums, whole>(args); }
#define UNISONO_PACKETS_FOR(ranks)                  \
  UNISONO_PACKETS(ranks, copy_ragged, false, false) \
  UNISONO_PACKETS(ranks, copy_whole, false, true)   \
  UNISONO_PACKETS(ranks, sum_ragged, true, false)   \
  UNISONO_PACKETS(ranks, sum_whole, true, true)

UNISONO_PACKETS_FOR(2)
UNISONO_PACKETS_FOR(4)
UNISONO_PACKETS_FOR(8)

// Proves a link at start-up.
UNISONO_KERNEL(unisono_probe, Probe, UNISONO_BLOCK) { arch::store_release(args.address, args.value); }

#if UNISONO_TRACES
// Tells a rank's state where its ring is, and leaves the time in the first mark.
UNISONO_KERNEL(unisono_start_trace, Probe, UNISONO_BLOCK) {
  arch::store<u64>(UNISONO_FIELD(args.address, State, trace), args.value);
  arch::store_release(UNISONO_FIELD(args.value, Mark, time), arch::nanoseconds());
}
#endif

}  // namespace unisono
