// Every collective opens with a header to each rank of the machine, which travels beside the data.
//
// It compares the calls' signatures, and hands over scalars and the addresses of buffers. A launch does not
// end before it has received all its calls' headers, so no rank gets more than a launch ahead of another.
// That is what lets the ring of headers, and the ring of packets, be used again with no further word.
#pragma once

#include "data/flags.h"
#include "launch/waiting.h"

namespace unisono {

// In place of the input's address: peers cannot use this rank's buffers in place.
constexpr u64 kOutOfReach = ~0ull;

struct Header {
  Signature signature;
  u64 weight, input, output;
};

// The headers lie at the start of an arena.
UNISONO_DEVICE u32 header_offset(const Context& context, u32 call, u32 sender) {
  return (call % (2 * kMostCalls) * context.near + sender) * kHeaderBytes;
}

// Each lap of the ring writes every word, so a few flags are enough.
UNISONO_DEVICE u32 header_flag(u32 call) { return call % kCallNumbers / (2 * kMostCalls) + 1; }

UNISONO_DEVICE void send_header(const Context& context, u64 arena, u32 call, const Header& header) {
  const u64 address = arena + header_offset(context, call, context.place);
  const u64 words[] = {header.signature.count, header.signature.kind, header.weight, header.input,
                       header.output};
  arch::store_packet_after_reads(address, make_packet(words[0], header_flag(call)));
  UNISONO_UNROLL
  for (u32 i = 1; i < 5; i++) arch::store_packet(address + 16 * i, make_packet(words[i], header_flag(call)));
}

// Waits for the first `kWords` words. Gives false if the peer has made another call, or on abort.
template <u32 kWords>
UNISONO_DEVICE bool receive_header(const Context& context, u32 call, u32 sender, Signature own,
                                   Header& header) {
  const u64 address = context.arena + header_offset(context, call, sender);
  Vector packets[5] = {};
  const bool has_come = await_peer(context, sender, own, [&] {
    UNISONO_UNROLL
    for (u32 i = 0; i < kWords; i++) packets[i] = arch::load_packet(address + 16 * i);
    bool all = true;
    UNISONO_UNROLL
    for (u32 i = 0; i < kWords; i++) all &= has_arrived(packets[i], header_flag(call));
    return all;
  });
  arch::acquire(address);
  header = {{data_of(packets[0]), data_of(packets[1])},
            data_of(packets[2]),
            data_of(packets[3]),
            data_of(packets[4])};
  const bool agrees = header.signature.count == own.count && header.signature.kind == own.kind;
  if (UNISONO_UNLIKELY(has_come && !agrees)) fail(context, kCallsDiffer, sender, own, header.signature);
  return has_come && agrees;
}

}  // namespace unisono
