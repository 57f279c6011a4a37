// Adds the rows that an all-reduce has left to a residual, and replaces them with its RMSNorm.
//
// A block takes a row at a time, and a lane a few pieces of it. Squares are summed in the canonical order, so
// the bits depend on neither the block's size nor the wave's. It waits for no peer, and so may fill the GPU.

#include "layout.h"
#include "unisono/data/elements.h"

namespace unisono {

// What the waves find in a row: a value for each `kWave` pieces.
constexpr u32 kMostPartials = kLongestRow / kRowUnit / arch::kWave;
constexpr u32 kLanePartials = (kMostPartials + arch::kWave - 1) / arch::kWave;
constexpr float kLargestFp8 = UNISONO_FNUZ_FP8 ? 240 : 448;

// Neighbouring elements of a row, as they lie in memory.
template <class Codec>
struct Piece {
  static constexpr u32 kWords = kRowUnit / Codec::kCount;
  Vector vectors[kWords / 4] = {};

  UNISONO_DEVICE void load(u64 row, u32 number) {
    UNISONO_UNROLL
    for (u32 i = 0; i < kWords / 4; i++) vectors[i] = arch::load<Vector>(row + 4 * kWords * number + 16 * i);
  }
  UNISONO_DEVICE void store(u64 row, u32 number) const {
    UNISONO_UNROLL
    for (u32 i = 0; i < kWords / 4; i++) arch::store<Vector>(row + 4 * kWords * number + 16 * i, vectors[i]);
  }

  UNISONO_DEVICE float operator[](u32 index) const {
    const u32 word = index / Codec::kCount;
    float values[Codec::kCount];
    Codec::unpack(vectors[word / 4].word[word % 4], values);
    return values[index % Codec::kCount];
  }

  // Rounds `value(index)` into each element.
  template <class Value>
  UNISONO_DEVICE void set(Value value) {
    UNISONO_UNROLL
    for (u32 word = 0; word < kWords; word++) {
      float values[Codec::kCount];
      UNISONO_UNROLL
      for (u32 i = 0; i < Codec::kCount; i++) values[i] = value(word * Codec::kCount + i);
      vectors[word / 4].word[word % 4] = Codec::pack(values);
    }
  }
};

UNISONO_DEVICE float sum(float a, float b) { return a + b; }
// It passes over NaN.
UNISONO_DEVICE float greater(float a, float b) { return b > a || a != a ? b : a; }

// Combines `kCount` terms pairwise.
template <u32 kCount, class Combine, class Term>
UNISONO_DEVICE float pairwise(Combine combine, Term term, u32 first = 0) {
  if constexpr (kCount == 1) {
    return term(first);
  } else {
    return combine(pairwise<kCount / 2>(combine, term, first),
                   pairwise<kCount / 2>(combine, term, first + kCount / 2));
  }
}

// The same for a term from each lane. All of them get the result.
template <class Combine>
UNISONO_DEVICE float across_wave(Combine combine, float term) {
  UNISONO_UNROLL
  for (u32 distance = 1; distance < arch::kWave; distance *= 2)
    term = combine(term, arch::of_partner(term, distance));
  return term;
}

// The block's work on one row, in as many laps as its lanes' registers need. What lies past its end counts as
// 0.
template <class Codec>
class Row {
 public:
  UNISONO_DEVICE Row(const Norm& args, u32 number)
      : args_(args),
        number_(number),
        pieces_(args.row_len / kRowUnit),
        laps_((pieces_ - 1) / (kHeldPieces * arch::block_size()) + 1),
        output_(args.output + u64(number) * args.row_len * Codec::kElementBytes),
        residual_(output_ - args.output + args.residual) {}

  // The passes go there and back, so each begins with the pieces that the one before has left in registers.
  UNISONO_DEVICE void run() {
    static UNISONO_SHARED float squares[kMostPartials], magnitudes[kMostPartials];
    Piece<Codec> weights[kHeldPieces];
    load(weights, args_.weight, laps_ - 1);
    UNISONO_NO_UNROLL
    for (u32 lap = 0; lap < laps_; lap++) add(lap, squares);

    const float mean = across_block(sum, squares) / float(args_.row_len);
    const float factor = 1 / arch::square_root(mean + args_.epsilon);
    UNISONO_NO_UNROLL
    for (u32 lap = laps_; lap-- > 0;) {
      if (lap + 1 < laps_) load(held_, residual_, lap), load(weights, args_.weight, lap);
      normalize(lap, factor, weights, magnitudes);
    }
    if (args_.quantized == 0) return;

    const float inverse = 1 / (args_.scales_rows ? find_scale(magnitudes) : arch::load<float>(args_.scales));
    UNISONO_NO_UNROLL
    for (u32 lap = 0; lap < laps_; lap++) {
      if (lap > 0) load(held_, output_, lap);
      quantize(lap, inverse);
    }
  }

 private:
  // Calls `work` with the place and the number of each piece that the lane holds in a lap.
  template <class Work>
  UNISONO_DEVICE void each_piece(u32 lap, Work work) const {
    UNISONO_UNROLL
    for (u32 at = 0; at < kHeldPieces; at++)
      work(at, (lap * kHeldPieces + at) * arch::block_size() + arch::thread_index());
  }

  UNISONO_DEVICE void load(Piece<Codec> (&pieces)[kHeldPieces], u64 row, u32 lap) const {
    each_piece(lap, [&](u32 at, u32 piece) {
      pieces[at] = {};
      if (piece < pieces_) pieces[at].load(row, piece);
    });
  }

  template <class Combine>
  UNISONO_DEVICE void note(Combine combine, float* partials, u32 piece, float term) const {
    term = across_wave(combine, piece < pieces_ ? term : 0);
    if (piece < pieces_ && piece % arch::kWave == 0) partials[piece / arch::kWave] = term;
  }

  template <class Combine>
  UNISONO_DEVICE float across_block(Combine combine, const float* partials) const {
    arch::sync_block();
    const auto partial = [&](u32 index) { return index * arch::kWave < pieces_ ? partials[index] : 0; };
    const u32 first = arch::thread_index() % arch::kWave * kLanePartials;
    return across_wave(combine, pairwise<kLanePartials>(combine, partial, first));
  }

  UNISONO_DEVICE void add(u32 lap, float* squares) {
    Piece<Codec> sums[kHeldPieces];
    load(sums, output_, lap);
    load(held_, residual_, lap);
    each_piece(lap, [&](u32 at, u32 piece) {
      Piece<Codec>& own = held_[at];
      own.set([&](u32 i) { return sums[at][i] + own[i]; });
      if (piece < pieces_) own.store(residual_, piece);
      note(sum, squares, piece, pairwise<kRowUnit>(sum, [&](u32 i) { return own[i] * own[i]; }));
    });
  }

  UNISONO_DEVICE void normalize(u32 lap, float factor, const Piece<Codec> (&weights)[kHeldPieces],
                                float* magnitudes) {
    each_piece(lap, [&](u32 at, u32 piece) {
      Piece<Codec>& own = held_[at];
      own.set([&](u32 i) { return own[i] * factor * (args_.weight_bias + weights[at][i]); });
      if (piece < pieces_) own.store(output_, piece);
      const auto magnitude = [&](u32 i) { return own[i] < 0 ? -own[i] : own[i]; };
      if (args_.scales_rows) note(greater, magnitudes, piece, pairwise<kRowUnit>(greater, magnitude));
    });
  }

  UNISONO_DEVICE float find_scale(const float* magnitudes) const {
    const float scale =
        greater(1 / (kLargestFp8 * kLeastScaleDivisor), across_block(greater, magnitudes) / kLargestFp8);
    if (arch::thread_index() == 0) arch::store<float>(args_.scales + 4ull * number_, scale);
    return scale;
  }

  UNISONO_DEVICE void quantize(u32 lap, float inverse) const {
    each_piece(lap, [&](u32 at, u32 piece) {
      float values[kRowUnit];
      UNISONO_UNROLL
      for (u32 i = 0; i < kRowUnit; i++) values[i] = held_[at][i] * inverse;
      const u64 codes = Float8E4M3::pack(values) | u64(Float8E4M3::pack(values + 4)) << 32;
      if (piece < pieces_)
        arch::store<u64>(args_.quantized + u64(number_) * args_.row_len + kRowUnit * piece, codes);
    });
  }

  const Norm& args_;
  const u32 number_, pieces_, laps_;
  const u64 output_, residual_;
  Piece<Codec> held_[kHeldPieces];
};

// The bound holds a block to the registers of half a multiprocessor.
UNISONO_KERNEL(unisono_norm, Norm, 2 * UNISONO_BLOCK) {
  arch::await_previous_kernel();
  arch::admit_next_kernel();
  UNISONO_NO_UNROLL
  for (u32 row = arch::block_index(); row < args.rows; row += arch::grid_size()) {
    if (row >= arch::grid_size()) arch::sync_block();
    if (Format(args.format) == Format::kBF16) Row<BFloat16>(args, row).run();
    if (Format(args.format) == Format::kF16) Row<Float16>(args, row).run();
    if (Format(args.format) == Format::kF32) Row<Float32>(args, row).run();
  }
}

}  // namespace unisono
