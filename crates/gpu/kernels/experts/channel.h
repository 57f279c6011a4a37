// The one loop of every exchange: a block's rounds with the same block of each other rank.
//
// `src/experts/geometry.rs` says where a round's data lies, and why nothing is overwritten early.
#pragma once

#include "experts/prepare.h"

namespace unisono::experts {

// A run of one rank's tokens.
struct Batch {
  u32 first, count;
};

// It lies in shared memory.
struct Channel {
  u32 number;
  // The number of the call's first round, among all of this rank's.
  u64 sequence;
  // Each rank's, and the most of them. They are known once the first round has come.
  u32 tokens[kMostRanks], most_tokens;
};

// What the threads of a block know of one round.
struct Round {
  const Launch& launch;
  const Channel& channel;
  u32 number;

  UNISONO_DEVICE u32 own() const { return launch.pe.number; }
  UNISONO_DEVICE u32 ranks() const { return launch.pe.count; }
  UNISONO_DEVICE u32 area() const { return (channel.sequence + number) % kAreas; }

  // Ranks take their peers in this order, so that they do not all write to the same one at once.
  UNISONO_DEVICE u32 peer(u32 turn) const {
    return own() + 1 + turn - (own() + 1 + turn >= ranks() ? ranks() : 0);
  }

  // Whether this rank's own rows need no staging, since the launch that sends them also receives them.
  UNISONO_DEVICE bool is_direct(u32 rank) const { return rank == own() && launch.sends && launch.receives; }

  UNISONO_DEVICE u64 header(u32 source) const {
    return launch.state + sizeof(State) +
           ((area() * kMostBlocks + channel.number) * ranks() + source) * sizeof(Header);
  }

  UNISONO_DEVICE u64 staging() const {
    const Geometry& geometry = launch.geometry;
    return launch.state + geometry.areas + area() * geometry.area_bytes +
           channel.number * geometry.channel_bytes;
  }

  UNISONO_DEVICE u64 message(u32 source) const { return staging() + source * launch.geometry.message_bytes; }

  // This round's part of a rank that has so many tokens.
  UNISONO_DEVICE Batch batch(u32 tokens) const {
    const u32 share = divide_up(tokens, arch::grid_size()), size = launch.geometry.batch;
    const u32 end = least(tokens, (channel.number + 1) * share),
              first = channel.number * share + number * size;
    return {first, first < end ? least(end - first, size) : 0};
  }

  // The most tokens that any rank has in it, if the rank with the most has so many.
  UNISONO_DEVICE u32 longest_batch(u32 tokens) const {
    return least(divide_up(tokens, arch::grid_size()), launch.geometry.batch);
  }

  UNISONO_DEVICE u32 side_bytes() const { return 4 * launch.call.signature.side_words; }

  // Sends a piece of the row at `from`. The first takes the side words along, and as a request the whole row.
  UNISONO_DEVICE void send_piece(const Piece& piece, bool is_first, u64 from, u64 side, u64 slot,
                                 u32 rank) const {
    if (shmem::detail::is_mapped(launch.pe, rank)) {
      piece.store<false>(shmem::detail::on_peer(launch.pe, slot, rank));
    } else if (is_first) {
      put_words(launch.pe, slot, from, launch.geometry.row_bytes, rank);
    }
    if (is_first && side_bytes() != 0)
      put_words(launch.pe, slot + launch.geometry.row_bytes, side, side_bytes(), rank);
  }

  UNISONO_DEVICE void signal() const {
    arch::sync_block();
    for (u32 turn = arch::thread_index(); turn < ranks() - 1; turn += arch::block_size()) {
      shmem::detail::signal(launch.pe, shmem::Atomic::kSet, header(own()) + kHeader_sequence,
                            channel.sequence + number + 1, peer(turn));
    }
  }

  UNISONO_DEVICE bool await() const {
    bool has_come = true;
    for (u32 turn = arch::thread_index(); turn < ranks() - 1 && has_come; turn += arch::block_size())
      has_come = await_peer(launch, header(peer(turn)) + kHeader_sequence, channel.sequence + number + 1,
                            peer(turn));
    return !arch::block_any(!has_come);
  }
};

UNISONO_DEVICE bool agree(u64 header, u64 other) {
  bool is_same = true;
  UNISONO_UNROLL
  for (u32 at = 0; at < kHeader_tokens; at += 8)
    is_same &= arch::load<u64>(header + at) == arch::load<u64>(other + at);
  return is_same;
}

// One thread calls it.
UNISONO_DEVICE void enter(const Launch& launch, Channel& channel) {
  // Blocks take channels as they start. The lowest that has not ended is then running on every rank, so a
  // launch needs room for only one block.
  channel.number = arch::fetch_add(launch.state + kState_entered, 1);
  channel.sequence = arch::load_relaxed(launch.state + kState_sequence) - launch.rounds_ago;
  if (!launch.sends) return;
  const Call& call = launch.call;
  const Kind kind = Kind(call.signature.kind);
  const u64 header = Round{launch, channel, 0}.header(launch.pe.number);
  struct Words {
    u64 all[sizeof(Signature) / 8];
  } words = shmem::copy_bits<Words>(call.signature);
  UNISONO_UNROLL
  for (u32 word = 0; word < sizeof(Signature) / 8; word++)
    arch::store<u64>(header + 8 * word, words.all[word]);
  arch::store<u64>(header + kHeader_dispatch,
                   kind == Kind::kRepeat || kind == Kind::kCombine ? arch::load<u64>(call.arrivals) : 0);
  arch::store<u64>(header + kHeader_tokens, call.tokens);
}

// Compares the first round's headers, and notes the ranks' tokens.
UNISONO_DEVICE bool read_headers(const Round& round, Channel& channel) {
  const u64 ours = round.header(round.own());
  bool is_same = true;
  for (u32 rank = arch::thread_index(); rank < round.ranks(); rank += arch::block_size()) {
    channel.tokens[rank] = arch::load<u64>(round.header(rank) + kHeader_tokens);
    is_same &= agree(round.header(rank), ours);
  }
  is_same = !arch::block_any(!is_same);
  if (arch::thread_index() == 0) {
    u32 most = 0, others = 0, other = 0;
    for (u32 rank = 0; rank < round.ranks(); rank++) {
      most = channel.tokens[rank] > most ? channel.tokens[rank] : most;
      if (!is_same && !agree(round.header(rank), ours) && others++ == 0) other = rank;
    }
    channel.most_tokens = most;
    if (!is_same)
      fail(round.launch, Fault::kCallsDiffer, u64(others) << 32 | other, round.header(other), ours);
  }
  arch::sync_block();
  return is_same;
}

// The last block to come here counts the rounds. If any has failed, it spoils the outputs and holds the
// stream.
template <class Steps>
UNISONO_DEVICE void leave(const Launch& launch, const Channel& channel, u32 rounds, bool is_sound) {
  bool must_spoil = false;
  arch::sync_block();
  if (arch::thread_index() == 0) {
    if (!is_sound) arch::fence();
    const u64 own = 1 + (u64(!is_sound) << 32), all = own + arch::fetch_add(launch.state + kState_left, own);
    if (u32(all) == arch::grid_size()) {
      arch::store_relaxed(launch.state + kState_entered, 0);
      arch::store_relaxed(launch.state + kState_left, 0);
      if (launch.sends) arch::store_relaxed(launch.state + kState_sequence, channel.sequence + rounds);
      must_spoil = all >> 32 != 0;
    }
  }
  if (!arch::block_any(must_spoil)) return;
  Steps::spoil(launch);
  if (arch::thread_index() == 0) await_verdict(launch.hold);
}

// A round is sent before the one ahead of it is received, so that it travels meanwhile.
template <class Steps>
UNISONO_DEVICE void exchange(const Launch& launch) {
  UNISONO_SHARED Channel channel;
  if (arch::thread_index() == 0) enter(launch, channel);
  bool is_sound = !arch::block_any(arch::thread_index() == arch::kWave && has_failed(launch));
  u32 rounds = 1;
  UNISONO_NO_UNROLL
  for (u32 number = 0; is_sound && number < rounds + launch.receives; number++) {
    const Round next = {launch, channel, number}, last = {launch, channel, number - 1};
    if (number > 0) is_sound = last.await();
    if (number == 1 && is_sound) {
      is_sound = read_headers(last, channel) && Steps::begin(last);
      if (Steps::kMovesRows && channel.most_tokens > 0)
        rounds = divide_up(divide_up(channel.most_tokens, arch::grid_size()), launch.geometry.batch);
    }
    if (is_sound && number < rounds && launch.sends) {
      // The last waves have the fewest rows.
      for (u32 turn = waves() - 1 - wave(); number == 0 && turn < next.ranks() - 1; turn += waves())
        put_words(launch.pe, next.header(next.own()), next.header(next.own()), kHeader_sequence,
                  next.peer(turn));
      Steps::send(next);
      next.signal();
    }
    if (is_sound && number > 0) Steps::receive(last);
  }
  leave<Steps>(launch, channel, rounds, is_sound);
}

}  // namespace unisono::experts
