// The kernel for all other programs. A call is cut into slices, and the slices of consecutive calls take the
// channels in turn, so the calls of a group run side by side.
//
// A rank may run fewer teams than there are channels. Every rank takes its slices in rising order, so the
// lowest unfinished one is always running everywhere.

#define UNISONO_CONTROL_WAVES 1
#include "collectives/channel.h"

namespace unisono {

UNISONO_DEVICE u32 channel_at(const Collectives& args, Sequence sequence, u32 distance) {
  const u32 channel = sequence.channel() + distance;
  return channel < args.channels ? channel : channel - args.channels;
}

// What a block keeps in shared memory.
struct Shared {
  Scratch scratches[kBlockTeams];
  u64 words[kWorkWords];
  // A copy of `State::rounds`, which loads beside the sequence and not after it.
  u64 rounds[kMostChannels];
};

// Runs the slices of a `team`, for its control wave. Gives false on a failure.
//
// Channels are counted from the launch's first. A team serves every `team_count`th from its own number on,
// and in a block that stands in also those of the same team in the blocks that were denied.
UNISONO_DEVICE bool run_slices(const Collectives& args, const Launch& launch, Sequence sequence,
                               Shared& shared, u32 team, u64& duties, const Tracer& tracer) {
  const Item* items = reinterpret_cast<const Item*>(shared.words + args.items);
  const u32 first_team = team * arch::grid_size();
  UNISONO_NO_UNROLL
  for (u32 lap = 0, row = 0, block = arch::block_index(), index = 0, first = 0; lap + row < args.slices;) {
    const u32 own = row + first_team + block;
    if (own < args.channels) {
      if (lap + own >= args.slices) return true;
      UNISONO_NO_UNROLL
      while (lap + own >= first + items[index].channels) first += items[index++].channels;
      const u32 channel = channel_at(args, sequence, own);
      Slice slice(args, shared.words, shared.scratches[team], tracer, items[index], sequence.call() + index,
                  lap + own - first, channel, shared.rounds[channel]);
      if (!slice.run([&] { duties = duties == 0 ? launch.call_roll() : duties; })) return false;
      // The next slice may be on the same channel.
      arch::sync_wave();
    }
    if (duties == 0) duties = launch.await_roll();
    if ((block = next_duty(duties, block)) < kMostBlocks) continue;
    block = arch::block_index();
    if ((row += team_count()) >= args.channels) lap += args.channels, row = 0;
  }
  return true;
}

UNISONO_DEVICE void run_collectives(const Collectives& args) {
  static UNISONO_SHARED Shared shared;
  const Context& context = args.context;
  const u64* words = shared.words;
  constexpr u32 kTeamWaves = kTeamThreads / arch::kWave;
  const u32 wave = wave_in_block(), team = wave / kTeamWaves;
  fetch_words(args, shared.words, kWorkWords);
  if (team_thread() == 0) shared.scratches[team].context = &context;
  const Launch launch(context);
  const Sequence sequence = launch.sequence();
  // A buffer may hold what a failed call has left, so no peer may get it then.
  const bool had_failed = has_failed(context);
  UNISONO_NO_UNROLL
  for (u32 i = arch::thread_index(); i < args.channels; i += arch::block_size())
    shared.rounds[i] = arch::load_relaxed(context.state + kState_rounds + 8 * i);
  const Tracer tracer{context.state, team_number(arch::block_index()), team_thread() == 0};
  tracer.mark(kMarkLaunch);
  arch::start_teams();
  const bool is_admitted = launch.is_admitted();

  bool is_fine = true;
  if (wave % kTeamWaves != 0) {
    run_movers(shared.scratches[team], wave % kTeamWaves - 1);
  } else {
    u64 duties = launch.stands_in() ? 0 : 1ull << arch::block_index();
    is_fine = !arch::wave_any(had_failed) &&
              (!is_admitted || run_slices(args, launch, sequence, shared, team, duties, tracer));
    start_movers(shared.scratches[team], 0);
    if (duties == 0) launch.await_roll();
  }
  tracer.end(!is_fine);

  const bool poisons = launch.end(!is_fine, [&] {
    UNISONO_NO_UNROLL
    for (u32 place = 0; place < context.near; place++) {
      const u64 address = words[place] + args.failures + 8 * context.place;
      if (arch::load_relaxed(address) == 0) arch::store_relaxed(address, sequence.call() + 1);
    }
  });
  launch.advance(sequence.after(context.calls, channel_at(args, sequence, context.advance), 0));
  UNISONO_NO_UNROLL
  for (u32 index = 0; poisons && index < args.item_count; index++) {
    const Item& item = reinterpret_cast<const Item*>(words + args.items)[index];
    poison(item.output, item.output_bytes,
           Format(reinterpret_cast<const Arithmetic*>(words + item.arithmetic)->format));
  }
  release_words(args);
}

UNISONO_KERNEL(unisono_collectives, Collectives, kBlockTeams* kTeamThreads) { run_collectives(args); }

}  // namespace unisono
