// The kernels that need no peer: counting and numbering the tokens of each bin, and quantising.
#pragma once

#include "experts/failure.h"
#include "experts/wave.h"
#include "launch/hold.h"
#include "unisono/data/elements.h"

namespace unisono::experts {

UNISONO_DEVICE u32 wave_in_grid() { return arch::block_index() * waves() + wave(); }

UNISONO_DEVICE i64 choice_at(const Call& call, u32 index) {
  return arch::load<i64>(call.choices + 8ull * index);
}

// Numbers the items that pass `test(item, column)` in any column, and gives their count. Each item is visited
// with a bit for each column that passed, and with the count of those before it.
template <class Test, class Visit>
UNISONO_DEVICE u32 scan(u32 items, u32 columns, Test test, Visit visit) {
  constexpr u32 kAhead = 8;
  u32 count = 0;
  UNISONO_NO_UNROLL
  for (u32 first = 0; first < items; first += kAhead * arch::kWave) {
    u32 passed[kAhead] = {};
    UNISONO_NO_UNROLL
    for (u32 column = 0; column < columns; column++) {
      UNISONO_UNROLL
      for (u32 i = 0; i < kAhead; i++)
        passed[i] |= u32(test(least(first + i * arch::kWave + lane(), items - 1), column)) << column;
    }
    UNISONO_UNROLL
    for (u32 i = 0; i < kAhead; i++) {
      const u32 item = first + i * arch::kWave + lane();
      const u64 lanes = arch::ballot(item < items && passed[i] != 0);
      if (item < items) visit(item, passed[i], count + count_bits(lanes & ((1ull << lane()) - 1)));
      count += count_bits(lanes);
    }
  }
  return count;
}

// The whole grid refuses a choice that is neither an expert nor -1, and visits each with whether it is an
// expert.
template <class Visit>
UNISONO_DEVICE void check_choices(const Launch& launch, Visit visit) {
  const Call& call = launch.call;
  const u32 experts = call.signature.experts, top_k = call.signature.top_k;
  bool is_wrong = false;
  for (u32 index = shmem::thread_in_grid(); index < call.tokens * top_k; index += shmem::grid_threads()) {
    const i64 choice = choice_at(call, index);
    visit(index, u64(choice) < experts);
    if (choice >= -1 && choice < i64(experts)) continue;
    fail(launch, Fault::kNoSuchExpert, index / top_k, choice, experts);
    is_wrong = true;
  }
  if (arch::wave_any(is_wrong) && lane() == 0) await_verdict(launch.hold);
}

// A wave for each rank. The experts' counts start as 0.
UNISONO_DEVICE void lay_out(const Launch& launch) {
  const Call& call = launch.call;
  const u32 top_k = call.signature.top_k, ranks = launch.pe.count;
  const u32 rank = wave_in_grid(), local = call.signature.experts / ranks;
  check_choices(launch, [&](u32 index, bool is_expert) {
    if (is_expert)
      arch::update_word(shmem::Atomic::kAdd, call.expert_counts + 4 * choice_at(call, index), 1u, 0u);
  });
  if (rank >= ranks) return;
  const auto is_there = [&](u32 token, u32 column) {
    return u64(choice_at(call, token * top_k + column)) - rank * local < local;
  };
  const u32 count = scan(call.tokens, top_k, is_there, [&](u32 token, u32 passed, u32) {
    arch::store<u8>(call.mask + u64(token) * ranks + rank, passed != 0);
  });
  if (lane() == 0) arch::store<u32>(call.counts + 4 * rank, count);
}

// A token's place: a rank, one of its bins, and how many of this rank's tokens go there before it.
constexpr u64 kNowhere = ~0ull;
UNISONO_DEVICE u32 rank_of(u64 place) { return place >> 48; }
UNISONO_DEVICE u32 bin_of(u64 place) { return u16(place >> 32); }

// The address of the `depth` places that tell `rank` of a token.
UNISONO_DEVICE u64 places_of(const Launch& launch, u32 rank, u32 token) {
  const Call& call = launch.call;
  const u64 index = call.signature.by_expert ? token : u64(rank) * call.tokens + token;
  return call.routes + 8 * (launch.pe.count * launch.geometry.bins + index * launch.geometry.depth);
}

// A wave for each bin of each rank.
UNISONO_DEVICE void route(const Launch& launch) {
  const Call& call = launch.call;
  const u32 bins = launch.geometry.bins, depth = launch.geometry.depth, ranks = launch.pe.count;
  const u32 bin = wave_in_grid(), rank = bin / bins;
  const bool by_expert = call.signature.by_expert;
  check_choices(launch, [&](u32 index, bool is_expert) {
    if (by_expert && !is_expert) arch::store<u64>(places_of(launch, 0, 0) + 8ull * index, kNowhere);
  });
  if (rank >= ranks) return;
  const u64 place = u64(rank) << 48 | u64(bin % bins) << 32;
  const auto record = [&](u32 token, u32 passed, u32 ordinal) {
    if (passed == 0 && !by_expert) arch::store<u64>(places_of(launch, rank, token), kNowhere);
    UNISONO_NO_UNROLL
    for (; passed != 0; passed &= passed - 1)
      arch::store<u64>(places_of(launch, rank, token) + 8 * count_bits((passed - 1) & ~passed),
                       place | ordinal);
  };
  const auto is_chosen = [&](u32 token, u32 column) {
    return choice_at(call, token * depth + column) == bin;
  };
  const auto is_masked = [&](u32 token, u32) {
    return arch::load<u8>(call.mask + u64(token) * ranks + rank) != 0;
  };
  const u32 count =
      by_expert ? scan(call.tokens, depth, is_chosen, record) : scan(call.tokens, 1, is_masked, record);
  if (lane() == 0) arch::store<u64>(call.routes + 8 * bin, count);
}

// Always OCP's encoding, of which the FNUZ cards' conversion lacks NaN and -0.
UNISONO_DEVICE u32 narrow_pair(float low, float high) {
  if (!UNISONO_FNUZ_FP8) return narrow_e4m3({low, high});
  const auto narrow = [](float value) -> u32 {
    return value != value ? 0x7f : narrow_e4m3({value, 0}) | (arch::bits_of(value) >> 24 & 0x80);
  };
  return narrow(low) | narrow(high) << 8;
}

// A thread for each 8 elements, so 16 of them share a scale.
UNISONO_DEVICE void quantize(const Call& call) {
  constexpr u32 kSharing = kScaledElements / 8;
  const u32 thread = arch::thread_index();
  const u64 vector = u64(arch::block_index()) * arch::block_size() + thread;
  const bool is_active = vector < u64(call.tokens) * (call.signature.hidden / 8);
  u32 words[4] = {};
  arch::load_if<false>(is_active, call.input + 16 * vector, words);
  float values[8], most = 1e-4f;
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++) BFloat16::unpack(words[i], values + 2 * i);
  UNISONO_UNROLL
  for (u32 i = 0; i < 8; i++) most = values[i] > most ? values[i] : -values[i] > most ? -values[i] : most;
  UNISONO_UNROLL
  for (u32 distance = 1; distance < kSharing; distance *= 2) {
    const float other = arch::of_partner(most, distance);
    most = other > most ? other : most;
  }
  if (!is_active) return;
  float scale = most * (1.0f / 448), factor = 448 / most;
  if (Scaling(call.scaling) != Scaling::kExact) {
    scale = arch::float_from_bits((arch::bits_of(scale) + 0x7fffff) & 0x7f800000);
    factor = 1 / scale;
  }
  u64 narrow = 0;
  UNISONO_UNROLL
  for (u32 i = 0; i < 4; i++)
    narrow |= u64(narrow_pair(values[2 * i] * factor, values[2 * i + 1] * factor)) << 16 * i;
  arch::store<u64>(call.output + 8 * vector, narrow);
  if (thread % kSharing != 0) return;
  if (Scaling(call.scaling) == Scaling::kExponent) {
    arch::store<u8>(call.side_output + vector / kSharing, arch::bits_of(scale) >> 23);
  } else {
    arch::store<float>(call.side_output + 4 * (vector / kSharing), scale);
  }
}

}  // namespace unisono::experts
