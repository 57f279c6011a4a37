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
  Launch launch(context, kState_channels, [&](u64 taken) {
    return taken - quotient(taken, channels, args.channel_inverse) * channels;
  });
  if (!launch.is_admitted()) return release_words(args);
  launch.begin();
  const Team team(launch.blocks());
  const Tracer tracer{context.state, team.number, team_thread() == 0};
  tracer.mark(kMarkLaunch);

  // Channels are counted from the launch's first. The team serves every `team.count`th.
  const Item* items = reinterpret_cast<const Item*>(words + args.items);
  bool is_fine = true;
  UNISONO_NO_UNROLL
  for (u32 index = 0, first = 0; index < args.item_count && is_fine; index++) {
    const Item& item = items[index];
    const u32 end = first + item.channels;
    UNISONO_NO_UNROLL
    for (u32 own = team.number, lap = 0; own < channels && lap + own < end && is_fine;) {
      if (lap + own >= first) {
        const u32 channel = u32(launch.cursor()) + own;
        // The last call's headers show that every peer's launch has begun.
        const bool is_last = index + 1 == args.item_count && team_in_block() == 0 && args.doorbells == 0;
        Slice slice(args, words, scratches[team_in_block()], tracer, item, launch.call() + index,
                    lap + own - first, channel < channels ? channel : channel - channels);
        is_fine = slice.run([&] {
          if (is_last) launch.make_way();
        });
        // The team's next slice may be on the same channel.
        if (index + 1 < args.item_count || end > team.count) team_any(false);
      }
      own += team.count;
      if (own >= channels && lap == 0) own = team.number, lap = channels;
    }
    first = end < channels ? end : end - channels;
  }
  tracer.end(!is_fine);

  const bool poisons = launch.end(!is_fine, [&] {
    UNISONO_NO_UNROLL
    for (u32 place = 0; place < context.near; place++) {
      const u64 address = words[place] + args.failures + 8 * context.place;
      if (arch::load_relaxed(address) == 0) arch::store_relaxed(address, launch.call() + 1);
    }
  });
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
