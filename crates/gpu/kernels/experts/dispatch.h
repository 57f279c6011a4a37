// The steps of a dispatch. A token travels once to each rank, which copies it into each of its bins that
// wants it.
#pragma once

#include "experts/channel.h"

namespace unisono::experts {

constexpr u64 kNoRow = ~0ull;

// The address of the `depth` rows that a token of `source` has here.
UNISONO_DEVICE u64 rows_of(const Launch& launch, u32 source, u32 token) {
  const u64 index = u64(source) * launch.call.most_tokens + token;
  return launch.call.arrivals + 8 * (1 + launch.pe.count + index * launch.geometry.depth);
}

struct Dispatch {
  static constexpr bool kMovesRows = true;

  // Where each source's rows start in each bin.
  static UNISONO_DEVICE u32* starts() {
    static UNISONO_SHARED u32 words[kMostExperts];
    return words;
  }

  static UNISONO_DEVICE bool records(const Call& call) {
    return Kind(call.signature.kind) == Kind::kDispatch;
  }
  static UNISONO_DEVICE u32 carried(const Call& call) {
    return call.signature.by_expert ? 0 : call.signature.top_k;
  }

  static UNISONO_DEVICE u64 slot(const Round& round, u32 source, u32 index) {
    return round.message(source) + round.launch.geometry.slots +
           u64(index) * round.launch.geometry.slot_bytes;
  }

  static UNISONO_DEVICE void send_lists(const Round& round, Batch batch) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const Geometry& geometry = launch.geometry;
    const u32 top_k = carried(call), lists = top_k != 0 ? 4 : 2;
    UNISONO_NO_UNROLL
    for (u32 item = wave(); item < round.ranks() * lists; item += waves()) {
      const u32 rank = round.peer(item / lists);
      const auto put = [&](u64 offset, u64 from, u32 bytes) {
        put_words(launch.pe, round.message(round.own()) + offset, from, bytes, rank);
      };
      const u64 first = u64(batch.first) * top_k;
      if (item % lists == 0 && round.number == 0)
        put(0, call.routes + 8 * rank * geometry.bins, 8 * geometry.bins);
      if (item % lists == 1)
        put(geometry.places, places_of(launch, rank, batch.first), 8 * batch.count * geometry.depth);
      if (item % lists == 2) put(geometry.choices, call.choices + 8 * first, 8 * batch.count * top_k);
      if (item % lists == 3) put(geometry.weights, call.weights + 4 * first, 4 * batch.count * top_k);
    }
  }

  static UNISONO_DEVICE void send(const Round& round) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const Batch batch = round.batch(call.tokens);
    const u32 row_bytes = launch.geometry.row_bytes, parts = Piece::count(row_bytes);
    send_lists(round, batch);
    UNISONO_NO_UNROLL
    for (u32 item = wave(); item < batch.count * parts; item += waves()) {
      const u32 index = item / parts, part = item % parts, token = batch.first + index;
      const u64 row = call.input + u64(token) * row_bytes,
                side = call.side_input + u64(token) * round.side_bytes();
      Piece piece(part, row_bytes);
      piece.load(row);
      const auto goes_there = [&](u32 turn) {
        const u32 rank = round.peer(turn);
        bool goes = false;
        for (u32 column = 0; column < launch.geometry.depth; column++)
          goes |= rank_of(arch::load<u64>(places_of(launch, rank, token) + 8 * column)) == rank;
        return goes && !round.is_direct(rank);
      };
      for_each_passing(round.ranks(), goes_there, [&](u32 turn) {
        round.send_piece(piece, part == 0, row, side, slot(round, round.own(), index), round.peer(turn));
      });
    }
  }

  // Works out where each source's rows go, and refuses more than there is room for.
  static UNISONO_DEVICE bool begin(const Round& round) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const u32 ranks = round.ranks(), bins = launch.geometry.bins, thread = arch::thread_index();
    const bool reports = round.channel.number == 0 && records(call);
    bool fits = true;
    for (u32 index = thread; index < bins * ranks; index += arch::block_size())
      starts()[index] = arch::load<u64>(round.message(index % ranks) + 8 * (index / ranks));
    arch::sync_block();
    u64 rows = 0;
    for (u32 bin = thread; bin < bins; bin += arch::block_size()) {
      rows = 0;
      for (u32 index = bin * ranks; index < (bin + 1) * ranks; index++) {
        const u32 count = starts()[index];
        if (reports && call.ranges != 0) arch::store<u64>(call.ranges + 8 * index, rows << 32 | count);
        starts()[index] = rows;
        rows += count;
      }
      if (rows > call.capacity) fail(launch, Fault::kTooManyRows, bin, rows, call.capacity), fits = false;
      if (reports && call.counts != 0) arch::store<u32>(call.counts + 4 * bin, rows);
    }
    for (u32 rank = thread; rank < ranks; rank += arch::block_size()) {
      const u32 tokens = round.channel.tokens[rank];
      if (tokens > call.most_tokens)
        fail(launch, Fault::kTooManyTokens, rank, tokens, call.most_tokens), fits = false;
      if (reports) arch::store<u64>(call.arrivals + 8 * (1 + rank), tokens);
    }
    if (reports && thread == 0) arch::store<u64>(call.arrivals, round.channel.sequence + 1);
    if (arch::block_any(!fits)) return false;
    if (carried(call) != 0) clear_unused(round);
    return true;
  }

  // Rows past the last that arrives have chosen no expert.
  static UNISONO_DEVICE void clear_unused(const Round& round) {
    const Call& call = round.launch.call;
    const u32 last = round.ranks() - 1, top_k = carried(call);
    const u64 used = (starts()[last] + arch::load<u64>(round.message(last))) * top_k;
    for (u64 index = used + round.channel.number * arch::block_size() + arch::thread_index();
         index < u64(call.capacity) * top_k; index += arch::grid_size() * arch::block_size()) {
      arch::store<i64>(call.choices_output + 8 * index, -1);
      arch::store<float>(call.weights_output + 4 * index, 0);
    }
  }

  // All of a row but its elements. `side` is where its side words are.
  static UNISONO_DEVICE void receive_rest(const Round& round, u32 source, u32 index, u64 side, u32 bin,
                                          u32 row) {
    const Call& call = round.launch.call;
    const Geometry& geometry = round.launch.geometry;
    const u32 words = call.signature.side_words, top_k = carried(call);
    for (u32 word = lane(); word < words; word += arch::kWave) {
      const u64 at = call.signature.by_expert ? (u64(bin) * words + word) * call.capacity + row
                                              : u64(row) * words + word;
      arch::store<u32>(call.side_output + 4 * at, arch::load<u32>(side + 4 * word));
    }
    if (lane() >= top_k) return;
    const u64 from = index * top_k + lane(), to = u64(row) * top_k + lane();
    const u32 local = call.signature.experts / round.ranks();
    const u64 choice =
        arch::load<u64>(round.message(source) + geometry.choices + 8 * from) - round.own() * local;
    const u32 weight = arch::load<u32>(round.message(source) + geometry.weights + 4 * from);
    arch::store<i64>(call.choices_output + 8 * to, choice < local ? i64(choice) : -1);
    arch::store<u32>(call.weights_output + 4 * to, choice < local ? weight : 0);
  }

  static UNISONO_DEVICE void receive(const Round& round) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const u32 row_bytes = launch.geometry.row_bytes, parts = Piece::count(row_bytes),
              depth = launch.geometry.depth;
    const u32 ranks = round.ranks(), longest = round.longest_batch(round.channel.most_tokens);
    UNISONO_NO_UNROLL
    for (u32 item = wave(); item < ranks * longest * parts; item += waves()) {
      const u32 part = item % parts, index = item / parts % longest, source = item / parts / longest;
      const Batch batch = round.batch(round.channel.tokens[source]);
      if (index >= batch.count) continue;
      const u32 token = batch.first + index;
      const auto place = [&](u32 column) {
        return arch::load<u64>(round.message(source) + launch.geometry.places + 8 * (index * depth + column));
      };
      const auto is_here = [&](u32 column) { return rank_of(place(column)) == round.own(); };
      const auto in_bin = [&](u64 place) { return starts()[bin_of(place) * ranks + source] + u32(place); };
      const auto row = [&](u64 place) { return u64(bin_of(place)) * call.capacity + in_bin(place); };
      const bool is_direct = round.is_direct(source);
      const u64 from = is_direct ? call.input + u64(token) * row_bytes : slot(round, source, index);
      const u64 own_row = lane() < depth && is_here(lane()) ? row(place(lane())) : kNoRow;
      if (part == 0 && lane() < depth && records(call)) {
        arch::store<u64>(rows_of(launch, source, token) + 8 * lane(), own_row);
        if (own_row != kNoRow && call.sources != 0) arch::store<u32>(call.sources + 4 * own_row, token);
      }
      if (!arch::wave_any(own_row != kNoRow)) continue;
      Piece piece(part, row_bytes);
      piece.load(from);
      const u64 side = is_direct ? call.side_input + u64(token) * round.side_bytes() : from + row_bytes;
      for_each_passing(
          depth, [&](u32) { return own_row != kNoRow; },
          [&](u32 column) {
            const u64 at = place(column);
            if (part == 0) receive_rest(round, source, index, side, bin_of(at), in_bin(at));
            piece.store<true>(call.output + row(at) * row_bytes);
          });
    }
  }

  static UNISONO_DEVICE void spoil(const Launch& launch) {
    const Call& call = launch.call;
    const u64 rows = u64(launch.geometry.bins) * call.capacity;
    poison(call.output, rows * launch.geometry.row_bytes, Format::kF32);
    poison(call.side_output, rows * 4 * call.signature.side_words, Format::kF32);
    poison(call.weights_output, rows * 4 * carried(call), Format::kF32);
    // The same bits make -1, and what follows the counts must not run over the rows.
    poison(call.choices_output, rows * 8 * carried(call), Format::kF32);
    for (u32 bin = arch::thread_index(); bin < launch.geometry.bins && call.counts != 0;
         bin += arch::block_size())
      arch::store<u32>(call.counts + 4 * bin, 0);
  }
};

// Tells the host what a dispatch by rank will bring.
struct Count {
  static constexpr bool kMovesRows = false;

  static UNISONO_DEVICE void send(const Round& round) {
    const Call& call = round.launch.call;
    const u32 ranks = round.ranks(), local = call.signature.experts / ranks;
    const u64 message = round.message(round.own());
    for (u32 rank = wave(); rank < ranks; rank += waves()) {
      put_words(round.launch.pe, message, call.routes, 8 * ranks, rank);
      put_words(round.launch.pe, message + 8 * ranks, call.expert_counts + 4 * rank * local, 4 * local, rank);
    }
  }

  static UNISONO_DEVICE bool begin(const Round&) { return true; }

  static UNISONO_DEVICE void receive(const Round& round) {
    const Call& call = round.launch.call;
    const u32 ranks = round.ranks(), words = 1 + ranks + call.signature.experts / ranks;
    for (u32 index = arch::thread_index(); index < ranks * words; index += arch::block_size()) {
      const u32 source = index / words, word = index % words;
      const u64 at = round.message(source) + (word <= ranks ? 8 * (word - 1) : 4 * (ranks + word - 1));
      arch::store<u32>(call.output + 4 * index,
                       word == 0 ? round.channel.tokens[source] : arch::load<u32>(at));
    }
  }

  static UNISONO_DEVICE void spoil(const Launch&) {}
};

}  // namespace unisono::experts
