// The steps of a combine. Each row goes back to a slot of its own, and its token's rank sums the slots in
// order.
#pragma once

#include "experts/dispatch.h"

namespace unisono::experts {

struct Combine {
  static constexpr bool kMovesRows = true;

  // A token has a column for each of its choices, or for each rank.
  static UNISONO_DEVICE u64 slot(const Round& round, u32 index, u32 column) {
    const Geometry& geometry = round.launch.geometry;
    return round.staging() + u64(index * geometry.columns + column) * geometry.slot_bytes;
  }

  static UNISONO_DEVICE void send(const Round& round) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const u32 row_bytes = launch.geometry.row_bytes, parts = Piece::count(row_bytes);
    // This rank's own turn is the last.
    const u32 ranks = round.ranks() - round.is_direct(round.own()),
              longest = round.longest_batch(call.most_tokens);
    UNISONO_NO_UNROLL
    for (u32 item = wave(); item < ranks * longest * parts; item += waves()) {
      const u32 part = item % parts, index = item / parts % longest,
                rank = round.peer(item / parts / longest);
      const Batch batch = round.batch(arch::load<u64>(call.arrivals + 8 * (1 + rank)));
      if (index >= batch.count) continue;
      const auto row = [&](u32 column) {
        return arch::load<u64>(rows_of(launch, rank, batch.first + index) + 8 * column);
      };
      const auto is_here = [&](u32 column) { return row(column) != kNoRow; };
      for_each_passing(launch.geometry.depth, is_here, [&](u32 column) {
        const u64 from = call.input + row(column) * row_bytes,
                  side = call.side_input + row(column) * round.side_bytes();
        Piece piece(part, row_bytes);
        if (shmem::detail::is_mapped(launch.pe, rank)) piece.load(from);
        round.send_piece(piece, part == 0, from, side,
                         slot(round, index, call.signature.by_expert ? column : round.own()), rank);
      });
    }
  }

  static UNISONO_DEVICE bool begin(const Round&) { return true; }

  // Its sums take twice as many registers again.
  using Term = PieceOf<8>;

  struct Sum {
    float values[Term::kVectors][8] = {};

    UNISONO_DEVICE void add(Term& piece, u64 row, float weight) {
      piece.load(row);
      UNISONO_UNROLL
      for (u32 i = 0; i < 4 * Term::kVectors; i++) {
        float pair[2];
        BFloat16::unpack(piece.words[i / 4][i % 4], pair);
        values[i / 4][i % 4 * 2] += pair[0] * weight;
        values[i / 4][i % 4 * 2 + 1] += pair[1] * weight;
      }
    }

    UNISONO_DEVICE void store(Term& piece, u64 row) const {
      UNISONO_UNROLL
      for (u32 i = 0; i < 4 * Term::kVectors; i++)
        piece.words[i / 4][i % 4] = BFloat16::pack(values[i / 4] + i % 4 * 2);
      piece.store<true>(row);
    }
  };

  static UNISONO_DEVICE void receive(const Round& round) {
    const Launch& launch = round.launch;
    const Call& call = launch.call;
    const Batch batch = round.batch(call.tokens);
    const u32 row_bytes = launch.geometry.row_bytes, columns = launch.geometry.columns;
    const u32 words = call.signature.side_words, parts = Term::count(row_bytes);
    const bool by_expert = call.signature.by_expert;
    UNISONO_NO_UNROLL
    for (u32 item = wave(); item < batch.count * parts; item += waves()) {
      const u32 index = item / parts, part = item % parts, token = batch.first + index;
      const u64 offset = u64(token) * row_bytes;
      const auto rank = [&](u32 column) {
        return rank_of(arch::load<u64>(places_of(launch, column, token) + (by_expert ? 8 * column : 0)));
      };
      const auto own_row = [&](u32 column) {
        return arch::load<u64>(rows_of(launch, round.own(), token) + (by_expert ? 8 * column : 0));
      };
      const auto counts = [&](u32 column) {
        const bool is_wanted =
            !by_expert || call.choices == 0 || choice_at(call, token * columns + column) >= 0;
        return is_wanted &&
               (round.is_direct(rank(column)) ? own_row(column) != kNoRow : rank(column) < round.ranks());
      };
      Term piece(part, row_bytes);
      Sum sum;
      UNISONO_NO_UNROLL
      for (u32 i = 0; i < 2; i++)
        if (call.biases[i] != 0) sum.add(piece, call.biases[i] + offset, 1);
      for_each_passing(columns, counts, [&](u32 column) {
        sum.add(piece,
                round.is_direct(rank(column)) ? call.input + own_row(column) * row_bytes
                                              : slot(round, index, column),
                by_expert ? arch::load<float>(call.weights + 4 * (u64(token) * columns + column)) : 1);
      });
      sum.store(piece, call.output + offset);
      if (part != 0 || words == 0) continue;
      float total = 0;
      for_each_passing(columns, counts, [&](u32 column) {
        const u64 side = round.is_direct(rank(column))
                             ? call.side_input + own_row(column) * round.side_bytes()
                             : slot(round, index, column) + row_bytes;
        if (lane() < words) total += arch::load<float>(side + 4 * lane());
      });
      const u32 bits = total != total ? 0x7fffffff : arch::bits_of(total);
      if (lane() < words) arch::store<u32>(call.side_output + 4 * (u64(token) * words + lane()), bits);
    }
  }

  static UNISONO_DEVICE void spoil(const Launch& launch) {
    const Call& call = launch.call;
    poison(call.output, u64(call.tokens) * launch.geometry.row_bytes, Format::kF32);
    poison(call.side_output, u64(call.tokens) * 4 * call.signature.side_words, Format::kF32);
  }
};

}  // namespace unisono::experts
