// The frame around each round of a channel.
//
// A rank opens a round by greeting every peer, and does not close it before every peer has greeted it.
// That one exchange, which runs beside the data, compares signatures, hands over buffer addresses and
// scalars, and shows that all ranks have left the previous round, whose staging can then be used again.
#pragma once

#include "waiting.h"

namespace unisono {

UNISONO_DEVICE Vector make_packet(u64 data, u64 round) {
  return {{u32(data), u32(round), u32(data >> 32), u32(round)}};
}
UNISONO_DEVICE bool has_arrived(Vector packet, u64 round) {
  return packet.word[1] == u32(round) && packet.word[3] == u32(round);
}
UNISONO_DEVICE u64 data_of(Vector packet) { return packet.word[0] | u64(packet.word[2]) << 32; }

UNISONO_DEVICE u64 round_address(const Context& context, u32 channel) {
  return UNISONO_FIELD(context.state, State, rounds) + channel * (8 * kRoundSpacing);
}

// Offsets into any rank's arena.
UNISONO_DEVICE u32 greeting_offset(const Context& context, u32 channel, u64 round, u32 sender) {
  return channel * context.control_bytes + (u32(round & 1) * context.ranks + sender) * kGreetingBytes;
}
UNISONO_DEVICE u32 counter_offset(const Context& context, u32 channel, u32 sender) {
  return channel * context.control_bytes + 2 * context.ranks * kGreetingBytes + sender * kCounterBytes;
}
UNISONO_DEVICE u32 area_offset(const Context& context, u32 protocol, u32 channel, u64 round) {
  return context.area_start[protocol] + (2 * channel + u32(round & 1)) * context.area_bytes[protocol];
}

// The first two words are the signature.
template <u32 kWords>
UNISONO_DEVICE void greet(u64 address, u64 round, const u64 (&words)[kWords]) {
  UNISONO_UNROLL
  for (u32 i = 0; i < kWords; i++)
    arch::store_packet_after_reads(address + 16 * i, make_packet(words[i], round));
}

// In a greeting's third word, the input's address: peers cannot use this rank's buffers in place.
constexpr u64 kOutOfReach = ~0ull;

// Looks once, and gives a bit for each word that has arrived.
template <u32 kWords>
UNISONO_DEVICE u32 read_greeting(u64 address, u64 round, u64 (&words)[kWords]) {
  Vector packets[kWords];
  UNISONO_UNROLL
  for (u32 i = 1; i < kWords; i++) packets[i] = arch::load_packet(address + 16 * i);
  packets[0] = arch::load_packet_acquire(address);
  u32 arrived = 0;
  UNISONO_UNROLL
  for (u32 i = 0; i < kWords; i++) {
    words[i] = data_of(packets[i]);
    arrived |= u32(has_arrived(packets[i], round)) << i;
  }
  return arrived;
}

// A peer that disagrees may send fewer words, so its signature is judged as soon as it is there.
template <u32 kWords>
UNISONO_DEVICE bool hear(const Context& context, u32 channel, u64 round, u32 peer, const u64 (&signature)[2],
                         u32 expected_words, u64 (&words)[kWords]) {
  const u64 address = context.arena + greeting_offset(context, channel, round, peer);
  const u32 expected = (1u << expected_words) - 1;
  auto agrees = [&] { return words[0] == signature[0] && words[1] == signature[1]; };
  bool heard = await_peer(context, peer, round, signature, [&] {
    const u32 arrived = read_greeting(address, round, words);
    return (arrived & expected) == expected || ((arrived & 0b11) == 0b11 && !agrees());
  });
  if (heard && !agrees()) fail(context, kCallsDiffer, peer, signature, {words[0], words[1]});
  return heard && agrees();
}

UNISONO_DEVICE u64 counter_after(u64 round, u32 phase) { return round << kPhaseBits | (phase + 1); }

// Tells the rank at `arena` that the block has finished a phase.
UNISONO_DEVICE void signal(const Context& context, u64 arena, u32 channel, u64 round, u32 phase,
                           bool publishes) {
  const u64 address = arena + counter_offset(context, channel, context.rank),
            counter = counter_after(round, phase);
  publishes ? arch::store_release(address, counter) : arch::store_after_reads(address, counter);
}

UNISONO_DEVICE bool await_signal(const Context& context, u32 peer, u32 channel, u64 round, u32 phase,
                                 const u64 (&signature)[2]) {
  const u64 address = context.arena + counter_offset(context, channel, peer);
  return await_peer(context, peer, round, signature,
                    [&] { return arch::load_acquire(address) >= counter_after(round, phase); });
}

// A packet's flag is the low half of a round's number, so a packet left lying for 2^32 rounds would
// look new. Long before that, two rounds in a row stamp all the packets of their area with their own.
UNISONO_DEVICE bool must_scrub(u64 round) { return (round + kScrubLead) % (1u << 30) < 2; }

// The whole block calls this, once it has read all that the round sent it.
UNISONO_DEVICE void scrub(const Context& context, u32 channel, u64 round) {
  auto stamp = [&](u32 offset, u32 bytes) {
    UNISONO_NO_UNROLL
    for (u32 at = 16 * arch::thread_index(); at < bytes; at += 16 * arch::block_size()) {
      arch::store_packet(context.arena + offset + at, make_packet(0, round));
    }
  };
  stamp(greeting_offset(context, channel, round, 0), context.ranks * kGreetingBytes);
  stamp(area_offset(context, kLL, channel, round), context.area_bytes[kLL]);
  arch::fence();
  arch::sync_block();
}

}  // namespace unisono
