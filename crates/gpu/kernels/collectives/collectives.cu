// The kernel for all other programs. A call is cut into slices, and the slices of consecutive calls take the
// channels in turn, so the calls of a group run side by side.
//
// A rank may run fewer teams than there are channels. Every rank takes its slices in rising order, so the
// lowest unfinished one is always running everywhere.

#include "collectives/channel.h"

namespace unisono {

UNISONO_DEVICE void run_collectives(const Collectives& args) {
  static UNISONO_SHARED u64 words[kWorkWords];
  static UNISONO_SHARED Scratch scratches[kBlockTeams];
  const Context& context = args.context;
  const u32 channels = args.channels;
  fetch_words(args, words, kWorkWords);
  arch::start_teams();
  const Launch launch(context);
  const Sequence sequence = launch.sequence();
  // A buffer may hold what a failed call has left, so no peer may get it then.
  const bool had_failed = has_failed(context);
  const Tracer tracer{context.state, team_number(arch::block_index()), team_thread() == 0};
  tracer.mark(kMarkLaunch);
  const auto channel_at = [&](u32 distance) {
    const u32 channel = sequence.channel() + distance;
    return channel < channels ? channel : channel - channels;
  };

  // Channels are counted from the launch's first. A team serves every `team_count`th from its own number on,
  // and in a block that stands in also those of the same team in the blocks that were denied.
  const Item* items = reinterpret_cast<const Item*>(words + args.items);
  const u32 item_count = launch.is_admitted() ? args.item_count : 0;
  u64 duties = launch.stands_in() ? 0 : 1ull << arch::block_index();
  bool is_fine = !team_any(had_failed);
  UNISONO_NO_UNROLL
  for (u32 index = 0, first = 0; index < item_count && is_fine; index++) {
    const Item& item = items[index];
    const u32 end = first + item.channels;
    UNISONO_NO_UNROLL
    for (u32 lap = 0, row = 0, block = arch::block_index(); is_fine;) {
      const u32 own = row + team_number(block);
      if (own < channels && lap + own >= first && lap + own < end) {
        Slice slice(args, words, scratches[team_in_block()], tracer, item, sequence.call() + index,
                    lap + own - first, channel_at(own));
        is_fine = slice.run([&] {
          if (duties == 0) duties = launch.call_roll();
        });
        // The team's next slice may be on the same channel.
        team_any(false);
      }
      if (duties == 0) duties = launch.await_roll();
      if ((block = next_duty(duties, block)) < kMostBlocks) continue;
      block = arch::block_index();
      if ((row += team_count()) < channels && lap + row < end) continue;
      if (lap != 0 || end <= channels) break;
      lap = channels, row = 0;
    }
    first = end < channels ? end : end - channels;
  }
  if (duties == 0) launch.await_roll();
  tracer.end(!is_fine);

  const bool poisons = launch.end(!is_fine, [&] {
    UNISONO_NO_UNROLL
    for (u32 place = 0; place < context.near; place++) {
      const u64 address = words[place] + args.failures + 8 * context.place;
      if (arch::load_relaxed(address) == 0) arch::store_relaxed(address, sequence.call() + 1);
    }
  });
  launch.advance(sequence.after(context.calls, channel_at(context.advance), 0));
  UNISONO_NO_UNROLL
  for (u32 index = 0; poisons && index < args.item_count; index++) {
    const Item& item = items[index];
    poison(item.output, item.output_bytes,
           Format(reinterpret_cast<const Arithmetic*>(words + item.arithmetic)->format));
  }
  release_words(args);
}

UNISONO_KERNEL(unisono_collectives, Collectives, UNISONO_BLOCK) { run_collectives(args); }

}  // namespace unisono
